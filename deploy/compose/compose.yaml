# The whole stack on one machine, with its ports on loopback. See docs/deployment.md.
name: hybridproxy

x-lake-keys: &lake-keys
  AWS_ACCESS_KEY_ID: hybridproxy
  AWS_SECRET_ACCESS_KEY: ${LAKE_SECRET:?put it in .env}

services:
  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    environment:
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?put it in .env}
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./events.sql:/docker-entrypoint-initdb.d/events.sql:ro
    ulimits:
      nofile: 262144

  # S3 on port 8333, and an Iceberg REST catalog on 8181.
  lake:
    image: chrislusf/seaweedfs:4.18
    command: [mini, -dir=/data, -ip=lake, -admin.ui=false, -webdav=false, -master.telemetry=false]
    environment: *lake-keys
    volumes:
      - lake:/data

  # Creates the warehouse's bucket, and ends.
  bucket:
    image: chrislusf/seaweedfs:4.18
    depends_on: [lake]
    entrypoint:
      - sh
      - -c
      - |
        until echo 's3tables.bucket -list -account 000000000000' | weed shell -master=lake:9333 | grep -q warehouse
        do
          sleep 1
          echo 's3tables.bucket -create -name warehouse -account 000000000000' | weed shell -master=lake:9333
        done

  hybridproxy:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    # It waits for ClickHouse by itself, with /readyz red.
    depends_on:
      clickhouse: {condition: service_started}
      bucket: {condition: service_completed_successfully}
    environment:
      <<: *lake-keys
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD}
      ADMIN_TOKEN: ${ADMIN_TOKEN:?put it in .env}
    ports:
      - 127.0.0.1:8124:8124
      - 127.0.0.1:9124:9124
      - 127.0.0.1:8125:8125
    volumes:
      # The folder: a file that is mounted alone misses an editor's save by rename.
      - ./proxy:/etc/hybridproxy:ro
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [admin_token]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${ADMIN_TOKEN}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hybridproxy.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/hybridproxy.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/hybridproxy.json:ro

secrets:
  admin_token:
    environment: ADMIN_TOKEN

volumes:
  clickhouse:
  lake:
  prometheus:
