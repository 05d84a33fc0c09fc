# promtool test rules alerts_test.yaml. Each alert keeps quiet first, and then fires.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="hybridproxy", instance="a"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: HybridproxyDown, eval_time: 11m, exp_alerts: []}
      - alertname: HybridproxyDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: hybridproxy, instance: a}
            exp_annotations:
              summary: A proxy cannot be scraped.

  - interval: 1m
    input_series:
      - series: hybridproxy_ready{instance="a"}
        values: 0x20
      - series: hybridproxy_ready{instance="b"}
        values: 0x3 1x20
    alert_rule_test:
      - {alertname: HybridproxyNotReady, eval_time: 4m, exp_alerts: []}
      - alertname: HybridproxyNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a has not published its views.

  - interval: 1m
    input_series:
      - series: hybridproxy_upstream_up{instance="a", replica="http://ch"}
        values: 0x20
      - series: hybridproxy_upstream_up{instance="b", replica="http://ch"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: HybridproxyUpstreamDown, eval_time: 9m, exp_alerts: []}
      - alertname: HybridproxyUpstreamDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, replica: "http://ch"}
            exp_annotations:
              summary: ClickHouse at http://ch does not answer.

  - interval: 1m
    input_series:
      - series: hybridproxy_segment_up{table="db.events", segment="cold"}
        values: 1x9 0x20
      - series: hybridproxy_segment_up{table="db.events", segment="hot"}
        values: 1x30
    alert_rule_test:
      - {alertname: HybridproxySegmentUnreadable, eval_time: 11m, exp_alerts: []}
      - alertname: HybridproxySegmentUnreadable
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, table: db.events, segment: cold}
            exp_annotations:
              summary: Queries that need segment cold of db.events fail.

  - interval: 1m
    input_series:
      - series: hybridproxy_table_error{table="db.events"}
        values: 0x9 1x20
    alert_rule_test:
      - {alertname: HybridproxyTableError, eval_time: 14m, exp_alerts: []}
      - alertname: HybridproxyTableError
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.events}
            exp_annotations:
              summary: The definition of db.events cannot be published.

  - interval: 1m
    input_series:
      - series: hybridproxy_last_reload_successful{instance="a"}
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: HybridproxyBadFile, eval_time: 14m, exp_alerts: []}
      - alertname: HybridproxyBadFile
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a refused its file, and would not start with it.

  - interval: 1m
    input_series:
      - series: hybridproxy_holds{table="db.events"}
        values: 1x19 0 1x60
    alert_rule_test:
      - {alertname: HybridproxyEditHeld, eval_time: 40m, exp_alerts: []}
      - alertname: HybridproxyEditHeld
        eval_time: 52m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.events}
            exp_annotations:
              summary: An edit of db.events is held because it would lose rows.

  - interval: 1m
    input_series:
      - series: hybridproxy_late_rows{table="db.events"}
        values: 0x59 7x200
    alert_rule_test:
      - {alertname: HybridproxyLateRows, eval_time: 170m, exp_alerts: []}
      - alertname: HybridproxyLateRows
        eval_time: 181m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.events}
            exp_annotations:
              summary: db.events has late rows that wait for a move.

  - interval: 1m
    input_series:
      - series: hybridproxy_unlisted_tables{instance="a"}
        values: 1x60
    alert_rule_test:
      - {alertname: HybridproxyTableNotInFile, eval_time: 29m, exp_alerts: []}
      - alertname: HybridproxyTableNotInFile
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a serves a tiered table that its file does not name.

  - interval: 1m
    input_series:
      - series: hybridproxy_mover_failing{instance="a", table="db.events"}
        values: 1x200
      - series: hybridproxy_mover_failing{instance="b", table="db.events"}
        values: 0x99 1x100
    alert_rule_test:
      - {alertname: HybridproxyMoverFailing, eval_time: 99m, exp_alerts: []}
      - alertname: HybridproxyMoverFailing
        eval_time: 161m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.events}
            exp_annotations:
              summary: Scheduled moves of db.events fail on every proxy.

  - interval: 1m
    input_series:
      - series: hybridproxy_queued_queries{instance="a"}
        values: 9 9 0 9x20
    alert_rule_test:
      - {alertname: HybridproxyQueriesQueued, eval_time: 6m, exp_alerts: []}
      - alertname: HybridproxyQueriesQueued
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Queries wait for a slot on a.

  - interval: 1m
    input_series:
      - series: hybridproxy_queries_total{plan="single"}
        values: 0+100x60
      - series: hybridproxy_query_errors_total{plan="single"}
        values: 0+10x30 350+50x30
    alert_rule_test:
      - {alertname: HybridproxyManyErrors, eval_time: 30m, exp_alerts: []}
      - alertname: HybridproxyManyErrors
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than a fifth of the queries fail.

  - interval: 1m
    input_series:
      - series: hybridproxy_queries_total{plan="passthrough"}
        values: 0+1000x120
      - series: hybridproxy_queries_total{plan="pushdown"}
        values: 0+10x120
      - series: hybridproxy_queries_total{plan="view"}
        values: 0+1x60 100+40x60
    alert_rule_test:
      - {alertname: HybridproxyMostlyView, eval_time: 60m, exp_alerts: []}
      - alertname: HybridproxyMostlyView
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: Most hybrid queries take the slow view plan.

  - interval: 1m
    input_series:
      - series: hybridproxy_conflicts{table="db.t"}
        values: 0 1x40
      - series: hybridproxy_alarms{table="db.t"}
        values: 0 1x40
      - series: hybridproxy_failing_statements{table="db.t"}
        values: 0 1x40
      - series: hybridproxy_lake_lag_seconds{table="db.t"}
        values: 7000+60x80
      - series: hybridproxy_lake_usual_lag_seconds{table="db.t"}
        values: 7200x80
    alert_rule_test:
      - {alertname: HybridproxyLakeLags, eval_time: 50m, exp_alerts: []}
      - alertname: HybridproxyLakeLags
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.t}
            exp_annotations:
              summary: The lake of db.t lags more than export_after explains.
      - alertname: HybridproxyStatementFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, table: db.t}
            exp_annotations:
              summary: A statement has not reached all cold rows of db.t.
      - {alertname: HybridproxyConflict, eval_time: 2m, exp_alerts: []}
      - alertname: HybridproxyConflict
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, table: db.t}
            exp_annotations:
              summary: db.t has a conflict. See hybridproxy resolve.
      - alertname: HybridproxyTableAlarm
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, table: db.t}
            exp_annotations:
              summary: db.t would fail hybridproxy check.
