apiVersion: v1
kind: Service
metadata:
  name: hybridproxy
spec:
  selector: {app.kubernetes.io/name: hybridproxy}
  sessionAffinity: ClientIP  # a client then meets its own cache entries again
  ports:
    - {name: http, port: 8124, targetPort: http}
    - {name: native, port: 9124, targetPort: native}
---
# Headless, so that Prometheus finds each pod by DNS, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: hybridproxy-admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: hybridproxy}
  ports:
    - {name: admin, port: 8125, targetPort: admin}
