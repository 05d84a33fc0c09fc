# yaml-language-server: $schema=hybrid.schema.json
# A canary cluster answers for some tenants, here a share of the user ids.
#
# Write the canary's tenants to both clusters. Raise canary_share to send more reads there, or set
# it to 0 to send none. Either edit is held unless the side that gains has the same rows.
version: 1
upstream:
  url: ${CLICKHOUSE_URL:-http://127.0.0.1:8123}
  user: ${CLICKHOUSE_USER:-default}
  password: ${CLICKHOUSE_PASSWORD:-}
tables:
  db.events:
    watermarks:
      canary_share: 4  # of 16
    segments:
      - name: stable
        source: db.events_stable
        where: user_id % 16 >= {canary_share}
      - name: canary
        source: remote('${CANARY_ADDRESS}', db.events_canary, 'default', '${CANARY_PASSWORD:-}')
        where: user_id % 16 < {canary_share}
