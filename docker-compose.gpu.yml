# Gives each shard one GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  shard-0:
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }
  shard-1:
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }
