# The router, for the shards of any shards*.yaml. See docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardline
data:
  MODEL_ID: HuggingFaceTB/SmolLM2-360M-Instruct
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline-router
spec:
  # Routers share the replicas, and one that holds none is not ready. So run at most as many as
  # there are replicas. The Helm chart also updates them without an outage.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: shardline, role: router }
  template:
    metadata:
      labels: { app: shardline, role: router }
    spec:
      terminationGracePeriodSeconds: 100
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: router
          image: shardline-router:0.1.0
          args:
            - router
            - --model-id=$(MODEL_ID)
            - --hostname=0.0.0.0
            - --shards=shardline-shards:9000
          envFrom:
            - configMapRef: { name: shardline }
            - secretRef: { name: shardline }
          ports:
            - { name: http, containerPort: 3000 }
            - { name: grpc, containerPort: 50051 }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 512Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector: { app: shardline, role: router }
  ports:
    - { name: http, port: 3000 }
    - { name: grpc, port: 50051, appProtocol: grpc }
---
# One DNS name for all the shards, ready or not: the router checks each shard's state itself.
apiVersion: v1
kind: Service
metadata:
  name: shardline-shards
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: shardline, role: shard }
  ports:
    - { name: shard, port: 9000 }
---
# The ports of gloo and NCCL have no authentication, so only Shardline's pods may reach a shard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardline-shards
spec:
  podSelector:
    matchLabels: { app: shardline, role: shard }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: shardline }
