apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-worker
spec:
  # No replicas here: KEDA sets them, and each apply would undo that.
  selector:
    matchLabels: {app: perdure-worker}
  template:
    metadata:
      labels: {app: perdure-worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      terminationGracePeriodSeconds: 135 # The drain, and time to record results and exit.
      containers:
        - name: perdure
          args:
            - worker
            - app:agents
            - --drain-seconds=120 # As long as your slowest tool.
            - --max-activities=200 # A backlog, which KEDA scales on, forms only when slots run out.
            - --health-port=9090
            - --health-host=0.0.0.0
          envFrom:
            - configMapRef: {name: perdure-settings}
            - secretRef: {name: perdure-worker}
          ports:
            - {name: health, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: perdure-worker}
