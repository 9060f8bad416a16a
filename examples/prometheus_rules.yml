# Alerts on the metrics of beam_agent.handlers.otel. The last two need handlers.poller as well.
groups:
  - name: beam-agent
    rules:
      - alert: AgentRunsFailing
        expr: |
          sum by (gen_ai_agent_name) (rate(beam_agent_runs_total{outcome="error"}[10m]))
            / sum by (gen_ai_agent_name) (rate(beam_agent_runs_total[10m])) > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: More than 5% of an agent's runs fail.

      # A series begins at its first rejection, which increase() alone would miss.
      - alert: AgentGuardrailRejecting
        expr: |
          sum by (gen_ai_agent_name, guardrail) (
            (beam_agent_guardrail_rejections_total
              unless beam_agent_guardrail_rejections_total offset 10m)
            or increase(beam_agent_guardrail_rejections_total[10m])
          ) >= 3
        labels: { severity: warning }
        annotations:
          summary: A guardrail ended three or more runs in ten minutes.

      - alert: AgentModelSlow
        expr: |
          histogram_quantile(0.95, sum by (le, gen_ai_request_model) (
            rate(gen_ai_client_operation_duration_seconds_bucket[10m])
          )) > 40
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One in twenty calls to a model takes over 40 seconds.

      - alert: AgentHandlerDetached
        expr: increase(beam_agent_handlers_detached_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A telemetry handler raised and was detached.

      - alert: AgentThreadsAbandoned
        expr: beam_agent_threads_abandoned > 500
        labels: { severity: page }
        annotations:
          summary: Blocked sync calls are piling up. At 1,000, new ones fail.

      - alert: AgentEventLoopBlocked
        expr: avg_over_time(beam_agent_event_loop_lag_seconds[5m]) > 0.25
        labels: { severity: warning }
        annotations:
          summary: Something blocks the event loop, and timeouts can't fire while it does.
