# Prometheus's alert rules for relight. They expect a scrape job called "relight".
groups:
  - name: relight
    rules:
      - alert: RelightDown
        expr: up{job="relight"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: RelightErrors
        expr: |
          sum by (model_name, model_version) (rate(relight_requests_total{status=~"5.."}[5m]))
            / sum by (model_name, model_version) (rate(relight_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} {{ $labels.model_version }} fails or refuses over 5% of its requests"

      - alert: RelightCannotLoad
        expr: |
          relight_ready_workers == 0
            and ignoring (kind) increase(relight_failures_total{kind="load"}[10m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} {{ $labels.model_version }} has no worker, and fails to load"

      - alert: RelightRestarts
        expr: increase(relight_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model_name }} {{ $labels.model_version }} keep being rebuilt"

      - alert: RelightQueueNearlyFull
        expr: relight_queue_depth / relight_queue_capacity > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model_name }} {{ $labels.model_version }} is nearly full"

      # It watches the wait for a worker, since a good time for a whole reply differs from model to model.
      - alert: RelightLongWaits
        expr: |
          histogram_quantile(0.95,
            sum by (model_name, model_version, le) (rate(relight_queue_wait_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over a second for a worker of {{ $labels.model_name }} {{ $labels.model_version }}"
