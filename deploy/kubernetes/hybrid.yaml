# yaml-language-server: $schema=../../config/hybrid.schema.json
version: 1
listen: 0.0.0.0:8124
native_listen: 0.0.0.0:9124
admin_listen: 0.0.0.0:8125
admin_token: ${ADMIN_TOKEN}
upstream:
  # One server, or the Service in front of several. The replicas of a Replicated table are found,
  # and stand in while this one is down. See docs/clusters.md.
  url: http://clickhouse:8123
  user: hybridproxy
  password: ${CLICKHOUSE_PASSWORD}
catalogs:
  lake:
    type: rest
    uri: http://iceberg-catalog:8181
    s3.region: us-east-1
    s3.access-key-id: ${AWS_ACCESS_KEY_ID}
    s3.secret-access-key: ${AWS_SECRET_ACCESS_KEY}
tables:
  db.events:
    # keep_hot: 90 days  # turn it on to move and trim on a schedule, from one pod at a time
    watermarks:
      hot_from: 2000-01-01  # everything is hot
    segments:
      - name: hot
        source: db.events_hot
        where: event_date >= {hot_from}
      - name: cold
        iceberg: {catalog: lake, table: lake.events}
        where: event_date < {hot_from}
