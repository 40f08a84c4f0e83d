# For `promtool test rules`. The instance "ill" has every fault, and "well" is just short of each.
rule_files: [../../deploy/alerts.yml]
tests:
  - input_series:
      - {series: 'up{job="headway", instance="ill"}', values: 0x40}
      - {series: 'up{job="headway", instance="well"}', values: 1x39 0}
      - {series: 'headway:engine_failed{instance="ill"}', values: 1x40}
      - {series: 'headway:engine_failed{instance="well"}', values: 0x40}
      - {series: 'headway:reload_failed{instance="ill"}', values: 1x40}
      - {series: 'headway:reload_failed{instance="well"}', values: 0x40}
      - {series: 'headway:capacity_used_ratio{instance="ill"}', values: 0.9x40}
      - {series: 'headway:capacity_used_ratio{instance="well"}', values: 0.8x20 0.9x19}
      - {series: 'vllm:request_success_total{instance="ill"}', values: 0+100x40}
      - {series: 'vllm:request_success_total{instance="well"}', values: 0+100x40}
      - {series: 'headway:refusals_total{instance="ill", cause="queue"}', values: 0+6x40}
      - {series: 'headway:refusals_total{instance="well", cause="queue"}', values: 0+4x40}
      - {series: 'headway:refusals_total{instance="well", cause="not_found"}', values: 0+90x40}
      - {series: 'vllm:inter_token_latency_seconds_count{instance="ill"}', values: 0+100x40}
      - {series: 'vllm:inter_token_latency_seconds_count{instance="well"}', values: 0+100x40}
      - {series: 'headway:late_tokens_total{instance="ill"}', values: 0+6x40}
      - {series: 'headway:late_tokens_total{instance="well"}', values: 0+4x40}
    interval: 1m
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{instance="ill"}', value: 6}]
