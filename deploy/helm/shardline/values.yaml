# docs/kubernetes.md explains these values, and what an upgrade does.

model:
  # A Hub id, or a path: /data is the model volume.
  id: HuggingFaceTB/SmolLM2-360M-Instruct
  # A commit keeps pods that start at different times on the same weights.
  revision: ""
  # The name that clients use, if not the id.
  servedName: ""

# The Dockerfile's targets `router` and `shard`, as you pushed them.
image:
  router: shardline-router
  shard: shardline-shard
  # By default the chart's appVersion. It is not added to an image that has a digest.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Flags for both routers and shards, such as --max-concurrent-requests=256.
extraArgs: []

router:
  # At most shard.replicas, as a router is ready only while it holds a replica.
  replicas: 2
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 2Gi }
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default, pods are spread over nodes where that is possible.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

shard:
  # Copies of the model, one in each pod.
  replicas: 2
  # Shards in each pod, each with a GPU of its own.
  tensorParallel: 1
  # false runs the model on CPUs.
  gpu: true
  gpuResource: nvidia.com/gpu
  # For each shard. kvOffload.memoryGb and the size of /dev/shm are added to the memory.
  cpus: 4
  memoryGi: 16
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

# Holds the downloaded models, their quantized weights and the compiled GPU kernels.
modelVolume:
  # By default each shard pod gets a ReadWriteOnce claim of its own. false uses an emptyDir.
  persistent: true
  size: 100Gi
  storageClass: ""
  # One claim for all pods, routers too. Across nodes it must be ReadWriteMany or ReadOnlyMany.
  existingClaim: ""
  readOnly: false

# The memory is for each shard, and the disk for each pod, in a claim of its own. 0 turns a tier off.
kvOffload:
  memoryGb: 0
  diskGb: 0
  storageClass: ""

# Each names a Secret of yours, and the key in it.
secrets:
  # Between routers and shards. Without a name, the chart makes one and keeps it through upgrades.
  shard: { name: "", key: SHARDLINE_SHARD_SECRET }
  hfToken: { name: "", key: HF_TOKEN }
  apiKey: { name: "", key: SHARDLINE_API_KEY }
  # The file of --api-keys-file. A change to it needs no restart.
  apiKeysFile: { name: "", key: keys.yaml }
  # What the ServiceMonitor sends, if that file has a metrics_key.
  metricsKey: { name: "", key: METRICS_KEY }

timeouts:
  # For a shard to download and load the model. Requests wait this long for a lost replica.
  loadSeconds: 1800
  # A stopping router still takes requests for this long, while load balancers forget it.
  deregisterSeconds: 10
  # It then has this long to finish them.
  drainSeconds: 90

service:
  type: ClusterIP
  httpPort: 3000
  grpcPort: 50051
  annotations: {}

podDisruptionBudget:
  enabled: true

# Only this release's routers may reach its shards.
networkPolicy:
  enabled: true
  # NetworkPolicy peers. If there are any, only they may reach the routers.
  routerClients: []

# These meet the `restricted` Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  # Otherwise each start would walk the model volume, and open the disk tier to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs the Gateway API Inference Extension. This names the Service of your endpoint picker.
inferencePool:
  enabled: false
  endpointPicker: { name: "", port: 9002, failureMode: FailOpen }
