# yaml-language-server: $schema=../../../config/hybrid.schema.json
version: 1
listen: 0.0.0.0:8124
native_listen: 0.0.0.0:9124
admin_listen: 0.0.0.0:8125
admin_token: ${ADMIN_TOKEN}
upstream:
  url: http://clickhouse:8123  # enough for a cluster too: see docs/clusters.md
  user: default
  password: ${CLICKHOUSE_PASSWORD}
catalogs:
  lake:
    type: rest
    uri: http://lake:8181
    warehouse: s3://warehouse
    s3.endpoint: http://lake:8333
    s3.region: us-east-1
    s3.access-key-id: ${AWS_ACCESS_KEY_ID}
    s3.secret-access-key: ${AWS_SECRET_ACCESS_KEY}
tables:
  db.events:
    keep_hot: 90 days  # the proxy moves and trims by itself, and never writes to this file
    watermarks:
      hot_from: 2000-01-01  # where it starts: everything is hot
    segments:
      - name: hot
        source: db.events_hot
        where: event_date >= {hot_from}
      - name: cold
        iceberg: {catalog: lake, table: lake.events}
        where: event_date < {hot_from}
