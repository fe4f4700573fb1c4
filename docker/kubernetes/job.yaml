# An example: two pods of two ranks, of which rank 3 keeps many cyclic objects. Your job needs only the `env`.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels: {app.kubernetes.io/name: train}
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: collexport-demo:0.1.0  # as pushed to your registry
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - examples/train_ddp.py
            - --hoarding-rank=3
            - --steps=20000
          env:
            - name: COLLEXPORT_HUB
              value: http://collexport:10074
            - name: COLLEXPORT_TOKEN
              valueFrom:
                secretKeyRef: {name: collexport, key: token}
            # The first of these labels that the pod has gives the job's name.
            - name: JOBSET_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
            - name: KUBEFLOW_JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['training.kubeflow.org/job-name']"}
            - name: KUBERNETES_JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
            # Else findings would name the pod, and not the machine to drain.
            - name: COLLEXPORT_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
# Gives the first pod the name by which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: train}
