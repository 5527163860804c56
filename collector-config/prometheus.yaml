# Scrapes the Collector of collector.yaml, and evaluates spanseal's alerts. Add your Alertmanager under `alerting`.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: collector
    honor_labels: true  # Keeps each worker's own `job` and `instance`.
    static_configs:
      - targets: [localhost:8889]
