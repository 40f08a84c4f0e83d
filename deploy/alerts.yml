groups:
  - name: headway
    rules:
      - alert: HeadwayDown
        expr: up{job="headway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or it refuses Prometheus's key."

      - alert: HeadwayEngineFailed
        expr: headway:engine_failed == 1
        labels: {severity: critical}
        annotations:
          summary: The engine of {{ $labels.model_name }} is dead or stuck. Restart the server.

      - alert: HeadwayRefusingRequests
        expr: |
          sum by (instance) (rate(headway:refusals_total{cause=~"queue|slots|memory|latency"}[5m]))
            > 0.05 * sum by (instance) (rate(vllm:request_success_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over one request for every twenty that it serves."

      - alert: HeadwayStreamsLate
        expr: |
          rate(headway:late_tokens_total[5m])
            > 0.05 * rate(vllm:inter_token_latency_seconds_count[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the tokens of {{ $labels.model_name }} miss the latency budget.

      - alert: HeadwayNearCapacity
        expr: headway:capacity_used_ratio > 0.85
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The traffic for {{ $labels.model_name }} takes over 85% of its capacity.

      - alert: HeadwayReloadFailed
        expr: headway:reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its new {{ $labels.file }}. The log says why."
