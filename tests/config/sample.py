FILE = """\
version: 1
upstream:
  url: http://127.0.0.1:8123
  user: proxy
  password: s3cret
tables:
  db.events:
    watermarks:
      hot_from: 2025-07-01  # ops edit this line, says Zoë
    segments:
      - name: hot
        source: db.events_hot
        where: event_date >= {hot_from}
      - name: cold
        source: db.events_cold
        where: event_date < {hot_from}
"""
