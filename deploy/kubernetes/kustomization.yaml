# Bring your own Temporal, PostgreSQL and KEDA, and two secrets. docs/operations.md lists them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, api.yaml, autoscaling.yaml]
images:
  - name: perdure
    newName: perdure # Your own image, built from ../Dockerfile.
    newTag: 0.1.0
configMapGenerator:
  - name: perdure-settings
    literals:
      - TEMPORAL_ADDRESS=temporal-frontend.temporal:7233
      - TEMPORAL_NAMESPACE=default
replacements:
  - source: {kind: ConfigMap, name: perdure-settings, fieldPath: data.TEMPORAL_ADDRESS}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.endpoint]
  - source: {kind: ConfigMap, name: perdure-settings, fieldPath: data.TEMPORAL_NAMESPACE}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.namespace]
patches:
  - path: pod.yaml
    target: {kind: Deployment}
