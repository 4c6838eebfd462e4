# First: kubectl create secret generic echomq --from-literal=url=valkey://HOST:6379
apiVersion: apps/v1
kind: Deployment
metadata:
  name: echomq-worker
spec:
  # No `replicas`: the ScaledObject sets it.
  selector:
    matchLabels: {app: echomq-worker}
  template:
    metadata:
      labels: {app: echomq-worker}
    spec:
      # The worker's --grace, and time to give back the jobs that are left and run shutdown hooks.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: echomq-example
          imagePullPolicy: IfNotPresent
          args:
            - worker
            - tasks:app
            - --queue=default
            - --concurrency=16
            - --grace=25
            - --health-dir=/tmp/health
            - --log-json
          env:
            - name: ECHOMQ_URL
              valueFrom:
                secretKeyRef: {name: echomq, key: url}
          # Allows five minutes for imports and start-up hooks. It does not need the server.
          startupProbe:
            exec:
              command: [sh, -c, "find /tmp/health/live -newermt '-5 seconds' | grep -q ."]
            initialDelaySeconds: 6  # By then, a file from before a restart is too old.
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # Restarts a worker that has been stuck for a minute. It passes while the server is down.
          livenessProbe:
            exec:
              command: [sh, -c, "find /tmp/health/live -newermt '-5 seconds' | grep -q ."]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Holds up a rollout whose new workers cannot use the server.
          readinessProbe:
            exec:
              command: [sh, -c, "find /tmp/health/ready -newermt '-5 seconds' | grep -q ."]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
