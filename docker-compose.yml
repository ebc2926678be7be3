# A router and two shards on one host. See docs/deployment.md.
name: shardline

x-common: &common
  init: true
  restart: unless-stopped
  environment:
    HF_HOME: /data
    HF_TOKEN:
    SHARDLINE_API_KEY:
  volumes:
    - models:/data
    - link:/run/shardline

x-shard: &shard
  <<: *common
  build:
    context: .
    target: shard
    args: [BASE_IMAGE, TORCH_BUILD, TORCH_CPU_INDEX, PIP_EXTRA_INDEX_URL]
  stop_grace_period: 10s # Docker's default; podman's API would otherwise kill at once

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
      args: [BASE_IMAGE]
    # Commands are strings, so that compose splits the variables that hold several flags.
    command: >-
      router "--model-id=${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}"
      --shards=unix:/run/shardline/shard-0,unix:/run/shardline/shard-1
      --hostname=0.0.0.0 "--otlp-endpoint=${OTLP_ENDPOINT:-}"
      ${COMMON_ARGS:-} ${ROUTER_ARGS:-}
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:${HTTP_PORT:-3000}:3000
      - ${PUBLISH_ON:-127.0.0.1}:${GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--router=127.0.0.1:3000"]
    # Start order does not matter. This stops the router first, so it drains while the shards run.
    depends_on: [shard-0, shard-1]
    stop_grace_period: 100s

  shard-0:
    <<: *shard
    command: >-
      shard "--model-id=${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}"
      --num-shard=2 --rank=0 --host-share=1/2
      --listen=unix:/run/shardline/shard-0 --shm-dir=/run/shardline
      ${QUANTIZE:+--quantize=$QUANTIZE} ${COMMON_ARGS:-} ${SHARD_ARGS:-}
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--shard=unix:/run/shardline/shard-0"]

  shard-1:
    <<: *shard
    command: >-
      shard "--model-id=${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}"
      --num-shard=2 --rank=1 --host-share=2/2
      --listen=unix:/run/shardline/shard-1 --shm-dir=/run/shardline
      ${QUANTIZE:+--quantize=$QUANTIZE} ${COMMON_ARGS:-} ${SHARD_ARGS:-}
    healthcheck:
      <<: *health
      test: [CMD, shardline, health, "--shard=unix:/run/shardline/shard-1"]

  # OTLP_ENDPOINT=jaeger:4317 docker compose --profile monitoring up
  # These services have no passwords, so they stay on loopback whatever PUBLISH_ON says.
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

  jaeger:
    profiles: [monitoring]
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/shardline/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./deploy/monitoring/datasources.yml:/etc/grafana/provisioning/datasources/shardline.yml:ro
      - ./deploy/monitoring/dashboards.yml:/etc/grafana/provisioning/dashboards/shardline.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/shardline/dashboard.json:ro
    ports: ["127.0.0.1:3001:3000"]

volumes:
  models:
  # Holds the shards' sockets and all-reduce buffers, because containers do not share /dev/shm.
  link:
    driver_opts:
      type: tmpfs
      device: tmpfs
      # 64 MiB, given in 4 KiB memory pages because podman treats `size` as a disk quota.
      o: nr_blocks=16k,uid=1000,mode=0700
