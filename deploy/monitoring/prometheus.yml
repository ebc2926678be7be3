global:
  scrape_interval: 5s
scrape_configs:
  - job_name: shardline
    static_configs:
      - targets: [router:3000]
