# Alert rules for the metrics of package metrics. Add this file to the rule_files of Prometheus.
groups:
  - name: poolmgr
    rules:
      - alert: PoolmgrBackendDown
        expr: poolmgr_backend_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot keep its heartbeat or its watch."
          action: Read BackendError in Stats, and check the API server and the host's Role. Cold starts fail meanwhile.

      - alert: PoolmgrPodsCannotStart
        expr: min by (job, environment) (poolmgr_pool_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods of {{ $labels.environment }} are failing to start."
          action: Read the environment's LastError in Stats, and fix the template, image or quota that it names.

      - alert: PoolmgrRequestsFailing
        expr: |
          sum by (job, environment) (rate(poolmgr_requests_total{outcome=~"unavailable|load-failed|timeout|broken"}[5m]))
            / sum by (job, environment) (rate(poolmgr_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.environment }} get no whole answer from their function."
          action: Split poolmgr_requests_total by outcome, and read the proxy's warnings for the function and the cause.

      - alert: PoolmgrRequestsRefused
        expr: |
          sum by (job, environment) (rate(poolmgr_requests_total{outcome="overloaded"}[5m]))
            / sum by (job, environment) (rate(poolmgr_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests to {{ $labels.environment }} find the queue full."
          action: Find the functions with waiters in Stats, and raise their MaxPods or Concurrency, or the cap that holds them.

      - alert: PoolmgrLongWaitsForPods
        expr: histogram_quantile(0.95, sum by (job, environment, le) (rate(poolmgr_request_wait_seconds_bucket[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.environment }} wait more than a second for a pod."
          action: If poolmgr_cold_start_phase_seconds is high, its phase says why. If not, raise MaxPods or Concurrency.

      - alert: PoolmgrPoolOftenEmpty
        expr: |
          sum by (job, environment) (rate(poolmgr_empty_pool_waits_total[15m]))
            / sum by (job, environment) (rate(poolmgr_cold_start_seconds_count[15m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 20% of cold starts in {{ $labels.environment }} find no warm pod."
          action: Raise the environment's MinWarm or MaxWarm.

      - alert: PoolmgrPodsDying
        expr: sum by (job, environment, cause) (increase(poolmgr_pod_deaths_total[15m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.environment }} keep dying: {{ $labels.cause }}."
          action: Find the functions with an error in Stats. If they run out of memory, raise the template's limit.

      - alert: PoolmgrNodesSilent
        expr: max by (job) (poolmgr_silent_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pods on some nodes do not answer."
          action: Read SilentNodes in Stats, and repair or remove those nodes. Their stateful functions fail meanwhile.

      - alert: PoolmgrPeerUnreachable
        expr: poolmgr_peers{state="unreachable"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach another replica."
          action: Read Peers in Stats for the cause, and check that NetworkPolicies let the replicas reach each other's port.

      - alert: PoolmgrEventsDropped
        expr: increase(poolmgr_dropped_events_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops events, so its metrics count too few."
          action: Move slow work out of Config.OnEvent.
