# Prometheus alert rules. docs/monitoring.md has the remedies.
# Sums keep `instance`, since two gateways in front of the same replicas report the same figures.
groups:
  - name: vinotap
    rules:
      - alert: VinotapUnreachable
        expr: up{job=~"vinotap.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."
      - alert: VinotapReplicaDown
        expr: vinotap_service_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A replica behind {{ $labels.instance }} does not answer."
      - alert: VinotapHttpErrors
        # The share of 5xx. A status has no series until it first occurs, so the share is found from the others.
        expr: >-
          1 - (
            sum by (job, instance) (rate(vinotap_http_requests_total{route!~"/health|/metrics", status!~"5.."}[5m]))
            or 0 * sum by (job, instance) (vinotap_http_requests_total)
          ) / sum by (job, instance) (rate(vinotap_http_requests_total{route!~"/health|/metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} end in a 5xx."
      - alert: VinotapModelFailed
        expr: sum by (job, instance, model) (increase(vinotap_model_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has crashed, hung or failed to load. Read the log."
      - alert: VinotapInternalErrors
        expr: sum by (job, instance) (increase(vinotap_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls have failed through a fault of the service. Read the log.
      - alert: VinotapStoreUnavailable
        expr: sum by (job, instance) (increase(vinotap_refusals_total{reason="store_unavailable"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The conversation store cannot be used.
      - alert: VinotapStoreFull
        expr: sum by (job, instance) (increase(vinotap_refusals_total{reason="store_full"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The conversation store refuses new turns. Free its disk, or raise --store-mb.
      - alert: VinotapKeyFileProblem
        expr: max by (job, instance) (vinotap_key_file_problems) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The key file is not in force as it is written. The log says why.
      - alert: VinotapOverloaded
        expr: sum by (job, instance) (rate(vinotap_refusals_total{reason="overloaded"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replicas keep refusing requests for lack of room. Add replicas.
      - alert: VinotapLongQueue
        expr: >-
          histogram_quantile(0.95, sum by (job, instance, model, le) (rate(vinotap_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over 10 s for {{ $labels.model }}. Add replicas."
      - alert: VinotapKvCacheTooSmall
        expr: sum by (job, instance, model) (rate(vinotap_preemptions_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps preempting requests. Raise --kv-cache-mb."
      - alert: VinotapModelReloading
        expr: max by (job, instance, model) (increase(vinotap_model_loads_total[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is loaded again and again. Raise --max-loaded-mb or --idle-unload."
      - alert: VinotapTenantLimited
        expr: sum by (job, instance, tenant) (rate(vinotap_tenant_refusals_total{reason="rate_limited"}[5m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The tenant {{ $labels.tenant }} keeps meeting its limits."
