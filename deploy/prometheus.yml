# prometheus --config.file deploy/prometheus.yml
# For one `vinotap serve`. docs/monitoring.md has what to change for several gateways.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: vinotap  # the rules and the dashboard look for jobs whose name begins so
    static_configs:
      - targets: ["127.0.0.1:8000"]
    authorization:
      credentials_file: vinotap.key  # an operator's key sees every tenant; with no keys set, remove this block
