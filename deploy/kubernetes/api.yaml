apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: perdure-api}
  template:
    metadata:
      labels: {app: perdure-api}
    spec:
      containers:
        - name: perdure
          args: [serve, --host=0.0.0.0, --port=8000]
          envFrom:
            - configMapRef: {name: perdure-settings}
            - secretRef: {name: perdure-api}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop: # Requests keep coming until the service has dropped this pod.
              exec: {command: [sleep, "5"]}
          startupProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # Not /health: a restart does not mend an outage of Temporal or the store.
            httpGet: {path: /, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 6
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-api
spec:
  selector: {app: perdure-api}
  ports:
    - {name: http, port: 80, targetPort: http}
