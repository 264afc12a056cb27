# Values for the prometheus-adapter Helm chart: the metric that the gpu overlay scales infer on.
rules:
  external:
    - seriesQuery: swath_waiting_prompts{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      # Averaged, since each scene makes a sawtooth.
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
