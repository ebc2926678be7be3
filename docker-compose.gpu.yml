# Gives each shard one GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# NCCL meets over the network, so each shard says what its name is there.
services:
  shard-0:
    shm_size: 1g
    environment:
      SHARDLINE_COLLECTIVE_HOST: shard-0
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }
  shard-1:
    shm_size: 1g
    environment:
      SHARDLINE_COLLECTIVE_HOST: shard-1
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }
