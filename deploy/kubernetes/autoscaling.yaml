# For KEDA 2.17 or later. Each agent has its own task queue, and so its own trigger.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: perdure-worker
spec:
  scaleTargetRef:
    name: perdure-worker
  minReplicaCount: 2 # Never 0: workers also wake sessions whose signal was lost, which no queue shows.
  maxReplicaCount: 20
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # An empty queue does not mean idle workers, so give them up one at a time.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 180}
  triggers:
    - type: temporal
      metadata:
        endpoint: from-kustomization
        namespace: from-kustomization
        taskQueue: perdure.support
        queueTypes: workflow,activity
        targetQueueSize: "10"
    - type: temporal
      metadata:
        endpoint: from-kustomization
        namespace: from-kustomization
        taskQueue: perdure.triage
        queueTypes: workflow,activity
        targetQueueSize: "10"
