# Gives each shard one GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# NCCL links two GPUs directly only if both shards see both GPUs, and share /dev/shm and a network
# namespace. Otherwise it sends everything over TCP. --host-share then picks each shard's GPU.
x-gpu-shard: &gpu-shard
  network_mode: service:namespaces
  ipc: service:namespaces
  environment:
    NCCL_HOSTID: shardline
    NCCL_SOCKET_IFNAME: lo
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu] }

services:
  # Holds what the shards share, so that either can restart without the other.
  namespaces:
    image: busybox:1.37
    command: sleep infinity
    init: true
    restart: unless-stopped
    ipc: shareable
    shm_size: 1g
  shard-0: *gpu-shard
  shard-1: *gpu-shard
