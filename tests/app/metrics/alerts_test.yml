# For `promtool test rules`. Model "bad" has every trouble, "good" has none, and "idle" has no worker on purpose.
rule_files: [../../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="relight", instance="a"}', values: 1x20}
      - {series: 'up{job="relight", instance="b"}', values: 0x20}
      - {series: 'relight_requests_total{model_name="bad", model_version="1", status="200"}', values: 0+90x20}
      - {series: 'relight_requests_total{model_name="bad", model_version="1", status="503"}', values: 0+10x20}
      - {series: 'relight_requests_total{model_name="good", model_version="1", status="200"}', values: 0+50x20}
      - {series: 'relight_requests_total{model_name="good", model_version="1", status="400"}', values: 0+50x20}
      - {series: 'relight_requests_total{model_name="good", model_version="1", status="503"}', values: 0+1x20}
      - {series: 'relight_ready_workers{model_name="bad"}', values: 0x20}
      - {series: 'relight_ready_workers{model_name="idle"}', values: 0x20}
      - {series: 'relight_failures_total{model_name="bad", kind="load"}', values: 0+1x20}
      - {series: 'relight_failures_total{model_name="idle", kind="load"}', values: 0x20}
      - {series: 'relight_restarts_total{model_name="bad"}', values: 0+1x20}
      - {series: 'relight_restarts_total{model_name="good"}', values: 0x10 1x9}
      - {series: 'relight_queue_depth{model_name="bad"}', values: 90x20}
      - {series: 'relight_queue_depth{model_name="good"}', values: 0x17 100x2}
      - {series: 'relight_queue_capacity{model_name="bad"}', values: 100x20}
      - {series: 'relight_queue_capacity{model_name="good"}', values: 100x20}
      - {series: 'relight_queue_wait_seconds_bucket{model_name="bad", le="1.0"}', values: 0+5x20}
      - {series: 'relight_queue_wait_seconds_bucket{model_name="bad", le="2.5"}', values: 0+10x20}
      - {series: 'relight_queue_wait_seconds_bucket{model_name="bad", le="+Inf"}', values: 0+10x20}
      - {series: 'relight_queue_wait_seconds_bucket{model_name="good", le="1.0"}', values: 0+10x20}
      - {series: 'relight_queue_wait_seconds_bucket{model_name="good", le="+Inf"}', values: 0+10x20}
    promql_expr_test:
      - expr: count by (alertname, model_name, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RelightDown", instance="b"}', value: 1}
          - {labels: '{alertname="RelightErrors", model_name="bad"}', value: 1}
          - {labels: '{alertname="RelightCannotLoad", model_name="bad"}', value: 1}
          - {labels: '{alertname="RelightRestarts", model_name="bad"}', value: 1}
          - {labels: '{alertname="RelightQueueNearlyFull", model_name="bad"}', value: 1}
          - {labels: '{alertname="RelightLongWaits", model_name="bad"}', value: 1}
