name: reports
profile: hybrid
flags:
  send_anonymous_usage_stats: false
