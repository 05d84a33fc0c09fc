# yaml-language-server: $schema=hybrid.schema.json
# A MergeTree cache in front of a lake table that another engine writes.
#
# Iceberg holds every row, and new commits show within two seconds. The cache holds a copy of the
# months that dashboards read. To widen it, copy the rows and then edit the watermark:
#   INSERT INTO db.events_cache SELECT * FROM db.events WHERE toYYYYMM(event_date) = 202512
# To narrow it, edit the watermark and then drop the partitions.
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
      cached_from: 2025-09-01
      cached_until: 2025-12-01
    segments:
      - name: cache
        source: db.events_cache
        where: event_date >= {cached_from} AND event_date < {cached_until}
      - name: older
        iceberg: {catalog: lake, table: lake.events}
        where: event_date < {cached_from}
      - name: newer
        iceberg: {catalog: lake, table: lake.events}
        where: event_date >= {cached_until}
