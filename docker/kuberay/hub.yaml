# A hub whose shards run on Ray, in place of ../kubernetes/hub.yaml, for jobs of more than 16,000 ranks.
# It needs KubeRay 1.6 or later, and the Secret `collexport`, with the keys `token` and `read-token`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: collexport
  labels: {app.kubernetes.io/name: collexport}
spec:
  entrypoint: collexport serve --ray auto --shards 8
  # The hub runs on the head. If either fails, KubeRay starts all anew, and the agents reconnect.
  backoffLimit: 1000
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Without it, any pod could run code on this cluster.
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {collexport/role: hub}
        spec:
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: hub
              image: collexport-ray:0.1.0  # as pushed to your registry
              env:
                - name: COLLEXPORT_TOKEN
                  valueFrom:
                    secretKeyRef: {name: collexport, key: token}
                - name: COLLEXPORT_READ_TOKEN
                  valueFrom:
                    secretKeyRef: {name: collexport, key: read-token}
                - name: COLLEXPORT_RECORDING_DIR
                  value: /data/recordings
              resources:
                requests: {cpu: "3", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: collexport}
    workerGroupSpecs:
      # The agents post to these pods directly, on ports that the shards choose.
      - groupName: shards
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {num-cpus: "2"}
        template:
          spec:
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: shards
                image: collexport-ray:0.1.0
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                resources:
                  requests: {cpu: "2", memory: 2Gi}
                  limits: {memory: 2Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
---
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
  selector: {collexport/role: hub}
  ports:
    - {name: http, port: 10074, targetPort: 10074}
