apiVersion: apps/v1
kind: Deployment
metadata:
  name: hybridproxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: hybridproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hybridproxy}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40  # preStop, then drain_timeout
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: hybridproxy}
      containers:
        - name: hybridproxy
          image: hybridproxy
          envFrom:
            - secretRef: {name: hybridproxy}
          ports:
            - {name: http, containerPort: 8124}
            - {name: native, containerPort: 9124}
            - {name: admin, containerPort: 8125}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending clients here
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}  # the cache, and a keep_hot move
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder: a subPath mount never sees an edit.
            - {name: config, mountPath: /etc/hybridproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: hybridproxy}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hybridproxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hybridproxy}
