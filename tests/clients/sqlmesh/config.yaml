gateways:
  clickhouse:
    connection:
      type: clickhouse
      host: 127.0.0.1
      port: {{ env_var('CLICKHOUSE_PORT') }}
      username: modeller
      password: {{ env_var('CLICKHOUSE_PASSWORD') }}
    state_connection:
      type: duckdb
      database: state.duckdb
model_defaults:
  dialect: clickhouse
disable_anonymized_analytics: true
