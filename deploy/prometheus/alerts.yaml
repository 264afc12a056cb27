# A Prometheus rule file. Tested by alerts.test.yaml.
groups:
  - name: swath
    rules:
      - alert: SwathStageDown
        # A stage whose last pod has gone exports nothing, so its absence counts too.
        expr: >-
          max by (stage) (swath_ready) == 0
          or absent(swath_ready{stage="gateway"})
          or absent(swath_ready{stage="preprocess"})
          or absent(swath_ready{stage="infer"})
          or absent(swath_ready{stage="postprocess"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.stage }} replica is ready.

      - alert: SwathRequestsFailing
        # Clients' own mistakes and cancellations are left out.
        expr: >-
          sum(rate(swath_requests_total{stage="gateway", status=~"INTERNAL|UNKNOWN|UNAVAILABLE"}[5m]))
          / sum(rate(swath_requests_total{stage="gateway"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of theirs."

      - alert: SwathStalled
        expr: >-
          sum(swath_waiting_prompts{stage="gateway"}) > 0
          unless sum(rate(swath_busy_seconds_total{stage="infer"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Prompts are waiting, but no infer replica is finishing any.

      - alert: SwathOverloaded
        expr: >-
          sum(rate(swath_requests_total{stage="gateway", status="RESOURCE_EXHAUSTED"}[5m]))
          / sum(rate(swath_requests_total{stage="gateway"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away for lack of room."

      - alert: SwathInferBacklog
        # Waiting prompts over prompts finished per second.
        expr: >-
          sum(swath_waiting_prompts{stage="gateway"})
          / (sum(rate(swath_requests_total{stage="infer", method="Infer", status="OK"}[5m])) > 0)
          > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Admitted jobs need {{ $value | humanizeDuration }} more of inference.

      - alert: SwathRetrying
        expr: sum by (stage) (rate(swath_retries_total[5m])) > 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The gateway keeps losing {{ $labels.stage }} replicas in the middle of work.
