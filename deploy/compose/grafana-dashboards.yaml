apiVersion: 1
providers:
  - name: hybridproxy
    type: file
    options:
      path: /etc/grafana/dashboards
