# yaml-language-server: $schema=hybrid.schema.json
# Resharding with no downtime: inserts go to the new cluster, and history follows month by month.
#
# Copy a month, then edit new_from back over it. The edit is held until the copy is complete:
#   INSERT INTO db.events_new SELECT * FROM cluster(old, db.events_local)
#   WHERE toYYYYMM(event_date) = 202509
# When no row is left below new_from, remove the second segment and set `where: "true"`.
version: 1
upstream:
  url: ${CLICKHOUSE_URL:-http://127.0.0.1:8123}
  user: ${CLICKHOUSE_USER:-default}
  password: ${CLICKHOUSE_PASSWORD:-}
tables:
  db.events:
    watermarks:
      new_from: 2025-10-01
    segments:
      - name: new
        source: db.events_new  # a Distributed table over the new cluster
        where: event_date >= {new_from}
      - name: old
        source: cluster(old, db.events_local)
        where: event_date < {new_from}
