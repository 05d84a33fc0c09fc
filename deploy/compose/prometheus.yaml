global:
  scrape_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: hybridproxy
    authorization:
      credentials_file: /run/secrets/admin_token
    static_configs:
      - targets: [hybridproxy:8125]
