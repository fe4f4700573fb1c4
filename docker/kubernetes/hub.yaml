# One hub for the jobs of a namespace. It needs the Secret `collexport`, with the keys `token` and `read-token`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: collexport
  labels: {app.kubernetes.io/name: collexport}
spec:
  # All ranks of a job must reach the same hub, so there are never two. Ranks reconnect after a restart.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: collexport}
  template:
    metadata:
      labels: {app.kubernetes.io/name: collexport}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Else each restart would open the recordings to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hub
          image: collexport-hub:0.1.0  # as pushed to your registry
          ports:
            - {name: http, containerPort: 10074}
          env:
            - name: COLLEXPORT_TOKEN
              valueFrom:
                secretKeyRef: {name: collexport, key: token}
            - name: COLLEXPORT_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: collexport, key: read-token}
            - name: COLLEXPORT_RECORDING_DIR
              value: /data/recordings
          # A busy hub answers late. Taking it out of the Service for that would look like the end of every job.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: collexport}
---
# The recordings outlive the pod. A running job takes up to 32 MB, and the hub deletes old runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: collexport
  labels: {app.kubernetes.io/name: collexport}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: collexport
  labels: {app.kubernetes.io/name: collexport}
spec:
  selector: {app.kubernetes.io/name: collexport}
  ports:
    - {name: http, port: 10074, targetPort: http}
