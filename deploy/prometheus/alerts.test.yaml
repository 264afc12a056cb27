# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a busy, healthy pipeline with careless clients and one pod draining raises nothing
    interval: 1m
    input_series:
      - {series: 'swath_ready{stage="gateway"}', values: 1x30}
      - {series: 'swath_ready{stage="preprocess"}', values: 1x30}
      - {series: 'swath_ready{stage="infer", pod="a"}', values: 1x30}
      - {series: 'swath_ready{stage="infer", pod="b"}', values: 0x30}
      - {series: 'swath_ready{stage="postprocess"}', values: 1x30}
      - {series: 'swath_requests_total{stage="gateway", status="OK"}', values: 0+100x30}
      - {series: 'swath_requests_total{stage="gateway", status="INVALID_ARGUMENT"}', values: 0+97x30}
      - {series: 'swath_requests_total{stage="gateway", status="INTERNAL"}', values: 0+1x30}
      - {series: 'swath_requests_total{stage="gateway", status="RESOURCE_EXHAUSTED"}', values: 0+2x30}
      - {series: 'swath_requests_total{stage="infer", method="Infer", status="OK"}', values: 0+600x30}
      - {series: 'swath_waiting_prompts{stage="gateway"}', values: 5000x30}
      - {series: 'swath_busy_seconds_total{stage="infer"}', values: 0+60x30}
      - {series: 'swath_retries_total{stage="infer"}', values: 0x10 40x19}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: one stage is not ready and another has vanished
    interval: 1m
    input_series:
      - {series: 'swath_ready{stage="gateway"}', values: 1x10}
      - {series: 'swath_ready{stage="preprocess"}', values: 1x10}
      - {series: 'swath_ready{stage="infer"}', values: 1 1 0x8}
      - {series: 'swath_ready{stage="postprocess"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: SwathStageDown, eval_time: 4m, exp_alerts: []}
      - alertname: SwathStageDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, stage: infer}
            exp_annotations: {summary: No infer replica is ready.}
          - exp_labels: {severity: critical, stage: postprocess}
            exp_annotations: {summary: No postprocess replica is ready.}

  - name: requests fail and are turned away
    interval: 1m
    input_series:
      - {series: 'swath_requests_total{stage="gateway", status="OK"}', values: 0+70x20}
      - {series: 'swath_requests_total{stage="gateway", status="UNAVAILABLE"}', values: 0+10x20}
      - {series: 'swath_requests_total{stage="gateway", status="RESOURCE_EXHAUSTED"}', values: 0+20x20}
    alert_rule_test:
      - alertname: SwathRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 10% of requests fail through no fault of theirs.}
      - alertname: SwathOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 20% of requests are turned away for lack of room.}

  - name: infer stands still
    interval: 1m
    input_series:
      - {series: 'swath_waiting_prompts{stage="gateway"}', values: 40x30}
      - {series: 'swath_busy_seconds_total{stage="infer"}', values: 7x30}
      - {series: 'swath_requests_total{stage="infer", method="Infer", status="OK"}', values: 9x30}
    alert_rule_test:
      - alertname: SwathStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Prompts are waiting, but no infer replica is finishing any."}
      - {alertname: SwathInferBacklog, eval_time: 20m, exp_alerts: []}

  - name: infer is far behind, and its replicas keep failing
    interval: 1m
    input_series:
      - {series: 'swath_waiting_prompts{stage="gateway", pod="a"}', values: 615x30}
      - {series: 'swath_waiting_prompts{stage="gateway", pod="b"}', values: 615.5x30}
      - {series: 'swath_requests_total{stage="infer", method="Infer", status="OK"}', values: 0+60x30}
      - {series: 'swath_retries_total{stage="infer"}', values: 0+6x30}
    alert_rule_test:
      - alertname: SwathInferBacklog
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Admitted jobs need 20m 30s more of inference.}
      - alertname: SwathRetrying
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, stage: infer}
            exp_annotations: {summary: The gateway keeps losing infer replicas in the middle of work.}
