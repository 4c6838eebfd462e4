apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: echomq-worker
spec:
  scaleTargetRef:
    name: echomq-worker
  minReplicaCount: 0  # Make it 1 if the app has a database outbox.
  maxReplicaCount: 20
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    - type: metrics-api
      metadata:
        # KEDA runs in a namespace of its own, so the host names ours: `default`.
        url: http://echomq-metrics.default.svc:9808/demand?queue=default
        valueLocation: slots
        targetValue: "16"  # The slots of one pod: --concurrency times --processes.
