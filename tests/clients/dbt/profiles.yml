hybrid:
  target: proxy
  outputs:
    proxy:
      type: clickhouse
      driver: "{{ env_var('CLICKHOUSE_DRIVER') }}"
      host: 127.0.0.1
      port: "{{ env_var('CLICKHOUSE_PORT') | as_number }}"
      user: default
      schema: "dbt_{{ env_var('CLICKHOUSE_DRIVER') }}"
