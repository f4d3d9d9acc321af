# As kubernetes.yaml, with two trackers on different nodes. It needs an etcd, and a new prefix for each run.
apiVersion: v1
kind: Secret
metadata: {name: train-token}
stringData: {TRACKER_TOKEN: replace-this-with-a-random-secret}  # Refused as it is: use `openssl rand -hex 24`.
---
apiVersion: v1
kind: Service
metadata: {name: trackers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train-tracker}
  ports: [{name: grpc, port: 29600}, {name: http, port: 8080}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: train-tracker}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata: {labels: {app: train-tracker}}
    spec:
      subdomain: trackers
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {labelSelector: {matchLabels: {app: train-tracker}}, topologyKey: kubernetes.io/hostname}
      containers:
        - name: tracker
          image: cluster-tracker
          imagePullPolicy: IfNotPresent
          args: [serve, --world-size, "8", --max-restarts, "3", --http-port, "8080", --state, "etcd://etcd:2379/train-1"]
          envFrom: [{secretRef: {name: train-token}}]
          readinessProbe: {httpGet: {path: /healthz, port: 8080}}  # A gRPC probe cannot speak TLS.
          livenessProbe: {httpGet: {path: /healthz, port: 8080}, timeoutSeconds: 10, failureThreshold: 6}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # More than --grace, so that an evicted pod's ranks can save.
      volumes: [{name: shm, emptyDir: {medium: Memory}}]  # NCCL and data loaders need more than the default 64 MiB.
      containers:
        - name: worker
          image: your-training-image
          imagePullPolicy: IfNotPresent
          command: [tracker, run, -n, "2", --grace, "50", --, python, train.py]
          resources: {limits: {nvidia.com/gpu: 2}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          env: [{name: TRACKER_ADDRESS, value: "train-tracker-0.trackers,train-tracker-1.trackers"}]
          envFrom: [{secretRef: {name: train-token}}]
