# For a scrape job named hybridproxy. docs/runbook.md says what to do about each.
groups:
  - name: hybridproxy
    rules:
      - alert: HybridproxyDown
        expr: up{job="hybridproxy"} == 0 or absent(up{job="hybridproxy"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A proxy cannot be scraped.

      - alert: HybridproxyNotReady
        expr: hybridproxy_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not published its views."

      - alert: HybridproxyUpstreamDown
        expr: max by (replica) (hybridproxy_upstream_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: ClickHouse at {{ $labels.replica }} does not answer.

      - alert: HybridproxySegmentUnreadable
        expr: min by (table, segment) (hybridproxy_segment_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Queries that need segment {{ $labels.segment }} of {{ $labels.table }} fail.

      - alert: HybridproxyTableError
        expr: max by (table) (hybridproxy_table_error) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The definition of {{ $labels.table }} cannot be published.

      - alert: HybridproxyConflict
        expr: max by (table) (hybridproxy_conflicts) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} has a conflict. See hybridproxy resolve."

      - alert: HybridproxyStatementFailing
        expr: max by (table) (hybridproxy_failing_statements) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A statement has not reached all cold rows of {{ $labels.table }}.

      - alert: HybridproxyLakeLags
        expr: max by (table) (hybridproxy_lake_lag_seconds - hybridproxy_lake_usual_lag_seconds) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The lake of {{ $labels.table }} lags more than export_after explains.

      - alert: HybridproxyTableAlarm
        expr: max by (table) (hybridproxy_alarms) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} would fail hybridproxy check."

      - alert: HybridproxyBadFile
        expr: hybridproxy_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its file, and would not start with it."

      - alert: HybridproxyTableNotInFile
        expr: hybridproxy_unlisted_tables > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a tiered table that its file does not name."

      - alert: HybridproxyEditHeld
        expr: max by (table) (hybridproxy_holds) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: An edit of {{ $labels.table }} is held because it would lose rows.

      - alert: HybridproxyLateRows
        expr: max by (table) (hybridproxy_late_rows) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has late rows that wait for a move."

      - alert: HybridproxyMoverFailing
        expr: min by (table) (hybridproxy_mover_failing) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Scheduled moves of {{ $labels.table }} fail on every proxy.

      - alert: HybridproxyQueriesQueued
        expr: hybridproxy_queued_queries > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Queries wait for a slot on {{ $labels.instance }}.

      - alert: HybridproxyManyErrors
        expr: >-
          sum(rate(hybridproxy_query_errors_total[5m])) / sum(rate(hybridproxy_queries_total[5m])) > 0.2
          and sum(rate(hybridproxy_query_errors_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a fifth of the queries fail.

      - alert: HybridproxyMostlyView
        expr: >-
          sum(rate(hybridproxy_queries_total{plan="view"}[15m]))
          / sum(rate(hybridproxy_queries_total{plan!="passthrough"}[15m])) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Most hybrid queries take the slow view plan.
