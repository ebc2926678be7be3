# Replicas of one shard each, each on its own GPU. Use it in place of shards.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardline-gpu-shard
spec:
  replicas: 2
  # The old pod must free its GPU before a new one can take it.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app: shardline, role: shard }
  template:
    metadata:
      labels: { app: shardline, role: shard }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: shard
          image: shardline-shard:0.1.0
          args:
            - shard
            - --model-id=$(MODEL_ID)
            - --listen=0.0.0.0:9000
          envFrom:
            - configMapRef: { name: shardline }
            - secretRef: { name: shardline }
          startupProbe:
            tcpSocket: { port: 9000 }
            failureThreshold: 360
          livenessProbe:
            exec:
              command: [shardline, health, "--shard=127.0.0.1:9000"]
            timeoutSeconds: 10
          resources:
            limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /data }
      volumes:
        - { name: models, emptyDir: {} }
