# For promtool test rules, which hack/lint runs.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: an hour with only small troubles fires nothing
    interval: 1m
    input_series:
      - {series: 'poolmgr_backend_up', values: 1x60}
      - {series: 'poolmgr_pool_up{environment="python"}', values: 1x20 0 0 1x37}
      - {series: 'poolmgr_requests_total{environment="python", outcome="ok"}', values: 0+100x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="function-error"}', values: 0+100x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="timeout"}', values: 0+5x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="overloaded"}', values: 0+1x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="1"}', values: 0+99x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="2.5"}', values: 0+100x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="+Inf"}', values: 0+100x60}
      - {series: 'poolmgr_empty_pool_waits_total{environment="python"}', values: 0+1x60}
      - {series: 'poolmgr_cold_start_seconds_count{environment="python"}', values: 0+10x60}
      - {series: 'poolmgr_pod_deaths_total{environment="python", cause="out-of-memory"}', values: 0x30 1x29}
      - {series: 'poolmgr_silent_nodes', values: 0x60}
      - {series: 'poolmgr_peers{state="reachable"}', values: 2x60}
      - {series: 'poolmgr_peers{state="unreachable"}', values: 0x60}
      - {series: 'poolmgr_dropped_events_total', values: 7x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}
  - name: an hour with every trouble fires each alert
    interval: 1m
    input_series:
      - {series: 'poolmgr_backend_up', values: 0x60}
      - {series: 'poolmgr_pool_up{environment="python"}', values: 0x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="ok"}', values: 0+100x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="timeout"}', values: 0+10x60}
      - {series: 'poolmgr_requests_total{environment="python", outcome="overloaded"}', values: 0+5x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="1"}', values: 0+80x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="2.5"}', values: 0+100x60}
      - {series: 'poolmgr_request_wait_seconds_bucket{environment="python", le="+Inf"}', values: 0+100x60}
      - {series: 'poolmgr_empty_pool_waits_total{environment="python"}', values: 0+5x60}
      - {series: 'poolmgr_cold_start_seconds_count{environment="python"}', values: 0+10x60}
      - {series: 'poolmgr_pod_deaths_total{environment="python", cause="out-of-memory"}', values: 0+1x60}
      - {series: 'poolmgr_silent_nodes', values: 1x60}
      - {series: 'poolmgr_peers{state="unreachable"}', values: 1x60}
      - {series: 'poolmgr_dropped_events_total', values: 0+1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="PoolmgrBackendDown"}', value: 1}
          - {labels: '{alertname="PoolmgrPodsCannotStart"}', value: 1}
          - {labels: '{alertname="PoolmgrRequestsFailing"}', value: 1}
          - {labels: '{alertname="PoolmgrRequestsRefused"}', value: 1}
          - {labels: '{alertname="PoolmgrLongWaitsForPods"}', value: 1}
          - {labels: '{alertname="PoolmgrPoolOftenEmpty"}', value: 1}
          - {labels: '{alertname="PoolmgrPodsDying"}', value: 1}
          - {labels: '{alertname="PoolmgrNodesSilent"}', value: 1}
          - {labels: '{alertname="PoolmgrPeerUnreachable"}', value: 1}
          - {labels: '{alertname="PoolmgrEventsDropped"}', value: 1}
