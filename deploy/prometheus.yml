# For a server on the same machine. If it has keys, put one that is `metrics_only` in the file
# `metrics-key` beside this one, and uncomment `authorization`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: headway
    # authorization: {credentials_file: metrics-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
