# The exporter, which the scaler reads. It keeps running when there are no workers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: echomq-metrics
spec:
  replicas: 1
  selector:
    matchLabels: {app: echomq-metrics}
  template:
    metadata:
      labels: {app: echomq-metrics}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: metrics
          image: echomq-example
          imagePullPolicy: IfNotPresent
          # A queue that is named here has metrics even before its first job.
          args: [metrics, --host=0.0.0.0, --port=9808, --queue=default]
          env:
            - name: ECHOMQ_URL
              valueFrom:
                secretKeyRef: {name: echomq, key: url}
          ports:
            - {name: http, containerPort: 9808}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: echomq-metrics
spec:
  selector: {app: echomq-metrics}
  ports:
    - {name: http, port: 9808, targetPort: http}
