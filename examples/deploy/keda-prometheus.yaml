# In place of kubernetes/keda.yaml, if Prometheus scrapes the exporter.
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
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Each exporter reports the same figure, so `max` comes first.
        query: sum(max by (queue) (echomq_demand_slots{queue="default"}))
        threshold: "16"  # The slots of one pod: --concurrency times --processes.
        ignoreNullValues: "false"  # An outage leaves no samples, which must not be read as 0.
