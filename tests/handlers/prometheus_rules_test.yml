rule_files: [../../examples/prometheus_rules.yml]
tests:
  - name: trouble
    input_series:
      - { series: 'beam_agent_runs_total{gen_ai_agent_name="a",outcome="ok"}', values: 0+90x20 }
      - { series: 'beam_agent_runs_total{gen_ai_agent_name="a",outcome="error"}', values: 0+10x20 }
      - { series: 'beam_agent_guardrail_rejections_total{guardrail="max_cost"}', values: _x15 3x5 }
      - { series: 'gen_ai_client_operation_duration_seconds_bucket{le="40.96"}', values: 0+8x20 }
      - { series: 'gen_ai_client_operation_duration_seconds_bucket{le="+Inf"}', values: 0+10x20 }
      - { series: beam_agent_handlers_detached_total, values: 0x15 1x5 }
      - { series: beam_agent_threads_abandoned, values: 600x20 }
      - { series: beam_agent_event_loop_lag_seconds, values: 1x20 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: "{}", value: 6 }]

  - name: calm
    input_series:
      - { series: 'beam_agent_runs_total{gen_ai_agent_name="a",outcome="ok"}', values: 0+99x20 }
      - { series: 'beam_agent_runs_total{gen_ai_agent_name="a",outcome="error"}', values: 0+1x20 }
      - { series: 'beam_agent_guardrail_rejections_total{guardrail="max_cost"}', values: 30x20 }
      - { series: 'gen_ai_client_operation_duration_seconds_bucket{le="40.96"}', values: 0+10x20 }
      - { series: 'gen_ai_client_operation_duration_seconds_bucket{le="+Inf"}', values: 0+10x20 }
      - { series: beam_agent_handlers_detached_total, values: 1x20 }
      - { series: beam_agent_threads_abandoned, values: 2x20 }
      - { series: beam_agent_event_loop_lag_seconds, values: 0x20 }
    promql_expr_test:
      - expr: count(ALERTS)
        eval_time: 20m
        exp_samples: []
