# yaml-language-server: $schema=hybrid.schema.json
# Three tiers: recent rows on fast disks, last year's on cheap ones, the rest in Iceberg.
#
# hot -> warm:  copy the rows, then edit hot_from. The edit is held until warm has them all.
# warm -> cold: hybridproxy move db.events warm_from 2025-05-01, then hybridproxy trim db.events
version: 1
upstream:
  url: ${CLICKHOUSE_URL:-http://127.0.0.1:8123}
  user: ${CLICKHOUSE_USER:-default}
  password: ${CLICKHOUSE_PASSWORD:-}
catalogs:
  lake:
    type: sql
    uri: ${CATALOG_URI}
    warehouse: ${WAREHOUSE}
tables:
  db.events:
    watermarks:
      hot_from: 2025-10-01
      warm_from: 2025-04-01
    derived:
      event_date: toDate(event_time)  # lets a filter on the timestamp prune too
    segments:
      - name: hot
        source: db.events_hot
        where: event_date >= {hot_from}
      - name: warm
        source: db.events_warm
        where: event_date >= {warm_from} AND event_date < {hot_from}
      - name: cold
        iceberg: {catalog: lake, table: lake.events}
        where: event_date < {warm_from}
