# Gives each shard one GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# NCCL's rendezvous uses the network, so each shard is given the host name that its peer can reach.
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
