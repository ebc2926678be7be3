# A router and two shards in one container, with no other manifest. Kubernetes gives a GPU to only
# one container, and NCCL links two GPUs directly only if both shards see both.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline-serve
spec:
  replicas: 1
  # The old pod must free its GPUs before a new one can take them.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: shardline-serve }
  template:
    metadata:
      labels: { app: shardline-serve }
    spec:
      terminationGracePeriodSeconds: 100
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: serve
          image: shardline-shard:0.1.0
          args:
            - serve
            - --model-id=HuggingFaceTB/SmolLM2-360M-Instruct
            - --hostname=0.0.0.0
          env:
            # NCCL's ports have no authentication, so they stay on loopback.
            - { name: NCCL_SOCKET_IFNAME, value: lo }
          ports:
            - { name: http, containerPort: 3000 }
            - { name: grpc, containerPort: 50051 }
          startupProbe:
            httpGet: { path: /health, port: http }
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          resources:
            limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: 2 }
          volumeMounts:
            - { name: models, mountPath: /data }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: models, emptyDir: {} }
        # NCCL needs more than a container's default of 64 MiB.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: shardline-serve
spec:
  selector: { app: shardline-serve }
  ports:
    - { name: http, port: 3000 }
    - { name: grpc, port: 50051, appProtocol: grpc }
