name: tiered
profile: hybrid
flags:
  send_anonymous_usage_stats: false
models:
  tiered:
    +materialized: incremental
    +order_by: id
    +partition_by: toYYYYMM(day)
