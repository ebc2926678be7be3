# Replicas that span nodes, one pod per shard. Needs the LeaderWorkerSet controller, which sets the
# LWS_ variables.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: shardline-group
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # Restart only the pod that failed. The other shards keep their weights and reconnect to it.
    restartPolicy: None
    workerTemplate:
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
              - --replica-name=$(LWS_LEADER_ADDRESS)
              - --num-shard=$(LWS_GROUP_SIZE)
              - --rank=$(LWS_WORKER_INDEX)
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
              # For GPUs, add `nvidia.com/gpu: 1`, and raise the memory to 16Gi.
              limits: { cpu: "4", memory: 4Gi }
            volumeMounts:
              - { name: models, mountPath: /data }
              - { name: shm, mountPath: /dev/shm }
        volumes:
          - { name: models, emptyDir: {} }
          # NCCL needs more than a container's default of 64 MiB.
          - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
