# A router and two shards on one host. See docs/deployment.md.
name: shardline

x-common: &common
  init: true
  restart: unless-stopped
  environment:
    HF_HOME: /data
    HF_TOKEN:
  volumes:
    - models:/data
    - link:/run/shardline

x-shard: &shard
  <<: *common
  build:
    context: .
    target: shard
    args: [PIP_EXTRA_INDEX_URL]

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30m # the first start downloads the model

services:
  router:
    <<: *common
    build:
      context: .
      target: router
    command:
      - router
      - &model --model-id=${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --shards=unix:/run/shardline/shard-0,unix:/run/shardline/shard-1
      - --hostname=0.0.0.0
      - --port=${HTTP_PORT:-3000}
      - --grpc-port=${GRPC_PORT:-50051}
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:${HTTP_PORT:-3000}:${HTTP_PORT:-3000}
      - ${PUBLISH_ON:-127.0.0.1}:${GRPC_PORT:-50051}:${GRPC_PORT:-50051}
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--router=127.0.0.1:${HTTP_PORT:-3000}"]
    # They may start in any order; this makes the router stop first, and drain while they run.
    depends_on: [shard-0, shard-1]
    stop_grace_period: 100s

  shard-0:
    <<: *shard
    command:
      - shard
      - *model
      - --num-shard=2
      - --rank=0
      - --host-share=1/2
      - --listen=unix:/run/shardline/shard-0
      - --shm-dir=/run/shardline
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--shard=unix:/run/shardline/shard-0"]

  shard-1:
    <<: *shard
    command:
      - shard
      - *model
      - --num-shard=2
      - --rank=1
      - --host-share=2/2
      - --listen=unix:/run/shardline/shard-1
      - --shm-dir=/run/shardline
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--shard=unix:/run/shardline/shard-1"]

volumes:
  models:
  # Holds the shards' sockets and their all-reduce: each container's own /dev/shm is private.
  link:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=64m,uid=1000,mode=0700
