# promtool test rules dashboards/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a GC straggler fires, and stops with the finding
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="straggler", cause="gc", rank="3", node="b"}
        values: 0.41 0.41 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CollexportGcStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: straggler, cause: gc, rank: "3", node: b}
            exp_annotations:
              summary: Garbage collection on rank 3 (b) costs llama 41% of its time
              description: Collect on all ranks at the same step, with collexport.planned_gc().
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportgcstraggler
              runbook_url: http://a:1/runbooks#collexportgcstraggler
      - {eval_time: 4m, alertname: CollexportGcStraggler, exp_alerts: []}
      - {eval_time: 1m, alertname: CollexportStraggler, exp_alerts: []}
      - {eval_time: 1m, alertname: CollexportRotatingGc, exp_alerts: []}

  - name: each other straggler gets the remedy for its cause
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="straggler", cause="data_loading", rank="0", node="a"}
        values: 0.2
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="straggler", cause="unknown", rank="3", node="b"}
        values: 0.1
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: straggler, cause: data_loading, rank: "0", node: a}
            exp_annotations:
              summary: "Waiting for rank 0 (a) costs llama 20% of its time: slow data loading"
              description: Use more workers and prefetching; check the storage.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportstraggler
              runbook_url: http://a:1/runbooks#collexportstraggler
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: straggler, cause: unknown, rank: "3", node: b}
            exp_annotations:
              summary: "Waiting for rank 3 (b) costs llama 10% of its time: an unknown cause"
              description: Profile the rank with py-spy; the hub's page has its pid.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportstraggler
              runbook_url: http://a:1/runbooks#collexportstraggler
      - {eval_time: 0m, alertname: CollexportGcStraggler, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportRotatingDelay, exp_alerts: []}

  - name: each bottleneck has one alert, with the remedy for its cause, and accuses no rank
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="bottleneck", cause="data_loading"}
        values: 0.48 0.48 stale
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="bottleneck", cause="gc"}
        values: 0.12 0.12 stale
      - series: collexport_lost_ratio{instance="a:1", training_job="llama"}
        values: 0.48 0.48 0 0 0
    alert_rule_test:
      - eval_time: 1m
        alertname: CollexportBottleneck
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: bottleneck, cause: data_loading}
            exp_annotations:
              summary: "A bottleneck on all ranks costs llama 48% of its time: slow data loading"
              description: Use more workers and prefetching; check the storage.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportbottleneck
              runbook_url: http://a:1/runbooks#collexportbottleneck
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: bottleneck, cause: gc}
            exp_annotations:
              summary: "A bottleneck on all ranks costs llama 12% of its time: garbage collection"
              description: Collect on all ranks at the same step, with collexport.planned_gc().
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportbottleneck
              runbook_url: http://a:1/runbooks#collexportbottleneck
      - {eval_time: 4m, alertname: CollexportBottleneck, exp_alerts: []}
      - {eval_time: 1m, alertname: CollexportSlowdown, exp_alerts: []}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 1m, exp_samples: [{labels: "{}", value: 2}]}

  - name: a slowdown has one alert, also when its cause changes
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="slowdown", cause="unknown"}
        values: 0.2 stale
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="slowdown", cause="gc"}
        values: _ 0.26 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CollexportSlowdown
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: slowdown}
            exp_annotations:
              summary: Steps have become slower, which costs llama 26% of its time
              description: See on the hub's page since when, and which share has grown.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportslowdown
              runbook_url: http://a:1/runbooks#collexportslowdown
      - {eval_time: 4m, alertname: CollexportSlowdown, exp_alerts: []}
      - {eval_time: 1m, alertname: CollexportBottleneck, exp_alerts: []}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 1m, exp_samples: [{labels: "{}", value: 1}]}

  - name: a job that is slow for no avoidable reason, or for one rank, has no bottleneck and no slowdown
    interval: 1m
    input_series:
      - series: collexport_time_seconds_total{instance="a:1", training_job="llama", activity="blocked"}
        values: 0+50x10
      - series: collexport_lost_ratio{instance="a:1", training_job="llama"}
        values: 0.4x10
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="straggler", cause="data_loading", rank="0", node="a"}
        values: 0.4x10
    alert_rule_test:
      - {eval_time: 10m, alertname: CollexportBottleneck, exp_alerts: []}
      - {eval_time: 10m, alertname: CollexportSlowdown, exp_alerts: []}

  - name: rotating GC accuses no rank
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="rotating", cause="gc"}
        values: 0.3
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportRotatingGc
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: rotating, cause: gc}
            exp_annotations:
              summary: Garbage collection on a different rank and node each time costs llama 30% of its time
              description: Collect on all ranks at the same step, with collexport.planned_gc().
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportrotatinggc
              runbook_url: http://a:1/runbooks#collexportrotatinggc
      - {eval_time: 0m, alertname: CollexportGcStraggler, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportRotatingDelay, exp_alerts: []}

  - name: uneven batches rotate too
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="rotating", cause="compute"}
        values: 0.3
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportRotatingDelay
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: rotating, cause: compute}
            exp_annotations:
              summary: "Waiting for a different rank and node each time costs llama 30% of its time: more compute than its peers"
              description: Spread the work; if it is equal, look for throttling.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportrotatingdelay
              runbook_url: http://a:1/runbooks#collexportrotatingdelay
      - {eval_time: 0m, alertname: CollexportRotatingGc, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportSlowTransfer, exp_alerts: []}

  - name: a slow link names no rank of another job with the same name
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{instance="a:1", training_job="llama", kind="slow_transfer", cause="unknown"}
        values: 0.5
      - series: collexport_finding{instance="a:1", training_job="llama", kind="slow_transfer", cause="unknown"}
        values: 1
      - series: collexport_finding_lost_ratio{instance="b:1", training_job="llama", kind="slow_transfer", cause="unknown", rank="3", node="b"}
        values: 0.25
      - series: collexport_finding{instance="b:1", training_job="llama", kind="slow_transfer", cause="unknown", rank="3", node="b"}
        values: 1
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportSlowTransfer
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: slow_transfer, cause: unknown}
            exp_annotations:
              summary: A slow link at ranks that cannot be named costs llama 50% of its time
              description: Check the links' error counters, speed and other traffic.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportslowtransfer
              runbook_url: http://a:1/runbooks#collexportslowtransfer
          - exp_labels: {severity: warning, instance: "b:1", training_job: llama, kind: slow_transfer, cause: unknown, rank: "3", node: b}
            exp_annotations:
              summary: A slow link at rank 3 (b) costs llama 25% of its time
              description: Check the links' error counters, speed and other traffic.
              page: http://b:1/?job=llama
              runbook: docs/runbooks.md#collexportslowtransfer
              runbook_url: http://b:1/runbooks#collexportslowtransfer
      - {eval_time: 0m, alertname: CollexportHang, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportNetworkConfig, exp_alerts: []}

  - name: a hang fires through a failed scrape, and until the job moves again
    interval: 1m
    input_series:
      - series: collexport_finding{instance="a:1", training_job="llama", kind="hang", cause="blocked", rank="2", node="b"}
        values: 1 stale 1 stale
      - series: collexport_job_state{instance="a:1", training_job="llama", state="hung"}
        values: 1 stale 1 0x3
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportHang
        exp_alerts: &hang
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama, kind: hang, cause: blocked, rank: "2", node: b}
            exp_annotations:
              summary: llama hangs, waiting for rank 2 (b)
              description: Read the stack on the hub's page, then restart the job.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexporthang
              runbook_url: http://a:1/runbooks#collexporthang
      - {eval_time: 1m, alertname: CollexportHang, exp_alerts: *hang}
      - {eval_time: 5m, alertname: CollexportHang, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportLongWait, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportMismatch, exp_alerts: []}
      - {eval_time: 0m, alertname: CollexportRankLost, exp_alerts: []}

  - name: a rank that is visibly working is a warning until the job is hung, and the timeout is no second page
    interval: 1m
    input_series:
      - series: collexport_finding{instance="a:1", training_job="llama", kind="hang", cause="blocked", rank="2", node="b"}
        values: 1x20
      - series: collexport_job_state{instance="a:1", training_job="llama", state="degraded"}
        values: 1x9 0x10
      - series: collexport_job_state{instance="a:1", training_job="llama", state="hung"}
        values: 0x9 1x4 0x5
      - series: collexport_job_state{instance="a:1", training_job="llama", state="failed"}
        values: 0x14 1x5
      - series: collexport_job_state{instance="a:1", training_job="another", state="hung"}
        values: 1x20
    alert_rule_test:
      - eval_time: 9m
        alertname: CollexportLongWait
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: hang, cause: blocked, rank: "2", node: b}
            exp_annotations:
              summary: llama stands still but may go on, waiting for rank 2 (b)
              description: Read the stack on the hub's page. Mark an intended wait with collexport.expect_wait().
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportlongwait
              runbook_url: http://a:1/runbooks#collexportlongwait
      - {eval_time: 9m, alertname: CollexportHang, exp_alerts: []}
      - {eval_time: 10m, alertname: CollexportHang, exp_alerts: *hang}
      - {eval_time: 12m, alertname: CollexportLongWait, exp_alerts: []}
      - {eval_time: 19m, alertname: CollexportHang, exp_alerts: *hang}
      - {eval_time: 19m, alertname: CollexportJobFailed, exp_alerts: []}

  - name: a hang of all ranks names none, and a rank that has never reported has no node
    interval: 1m
    input_series:
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="llama", kind="hang", cause="blocked"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="llama", kind="hang", cause="unknown", rank="3"}'}
      - {values: "1", series: 'collexport_job_state{instance="a:1", training_job="llama", state="hung"}'}
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportHang
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama, kind: hang, cause: blocked}
            exp_annotations:
              summary: llama hangs, and no single rank is to blame
              description: Read the stack on the hub's page, then restart the job.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexporthang
              runbook_url: http://a:1/runbooks#collexporthang
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama, kind: hang, cause: unknown, rank: "3"}
            exp_annotations:
              summary: llama hangs, waiting for rank 3
              description: Read the stack on the hub's page, then restart the job.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexporthang
              runbook_url: http://a:1/runbooks#collexporthang

  - name: a failure that no finding explains pages, with links to the hub's public address
    interval: 1m
    input_series:
      - {values: "0 1", series: 'collexport_job_state{instance="a:1", training_job="llama", state="failed"}'}
      - {values: "1 1", series: 'collexport_finding{instance="a:1", training_job="llama", kind="network_config", cause="unknown"}'}
      - {values: "1 1", series: 'collexport_finding{instance="b:1", training_job="llama", kind="rank_lost", cause="unknown"}'}
      - {values: "1 1", series: 'collexport_job_info{instance="a:1", training_job="llama", public_url="https://monitor.example/hub"}'}
    alert_rule_test:
      - {eval_time: 0m, alertname: CollexportJobFailed, exp_alerts: []}
      - eval_time: 1m
        alertname: CollexportJobFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama, state: failed}
            exp_annotations:
              summary: llama has failed or was killed, and no single rank is to blame
              description: Read the job's log, and ask the scheduler whether it ran out of memory or time.
              page: https://monitor.example/hub/?job=llama
              runbook: docs/runbooks.md#collexportjobfailed
              runbook_url: https://monitor.example/hub/runbooks#collexportjobfailed

  - name: a job that stays unknown is for information, and one that is cut off is only silent
    interval: 1m
    input_series:
      - {values: "1x2 0 1x10", series: 'collexport_job_state{instance="a:1", training_job="llama", state="unknown"}'}
      - {values: "0.5x14", series: 'collexport_silence_seconds{instance="a:1", training_job="llama"}'}
      - {values: "1x14", series: 'collexport_job_state{instance="a:1", training_job="cut off", state="unknown"}'}
      - {values: "0+60x14", series: 'collexport_silence_seconds{instance="a:1", training_job="cut off"}'}
    alert_rule_test:
      - {eval_time: 8m, alertname: CollexportJobUnknown, exp_alerts: []}
      - eval_time: 9m
        alertname: CollexportJobUnknown
        exp_alerts:
          - exp_labels: {severity: info, instance: "a:1", training_job: llama, state: unknown}
            exp_annotations:
              summary: collexport cannot tell whether llama is healthy
              description: The job may be fine. The report's summary says what collexport cannot see.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportjobunknown
              runbook_url: http://a:1/runbooks#collexportjobunknown

  - name: a mismatch among nine ranks is one alert, whatever the job's name
    interval: 1m
    input_series:
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="1", node="n1"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="2", node="n2"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="3", node="n3"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="4", node="n4"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="5", node="n5"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="6", node="n6"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="7", node="n7"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="8", node="n8"}'}
      - {values: "1", series: 'collexport_finding{instance="a:1", training_job="a \"b\" %s", kind="mismatch", cause="unknown", rank="9", node="n9"}'}
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportMismatch
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:1", training_job: a "b" %s, kind: mismatch, cause: unknown}
            exp_annotations:
              summary: a "b" %s has a mismatched collective on 9 ranks such as rank 1 (n1)
              description: Stop the job, and make all ranks issue the same call.
              page: http://a:1/?job=a+%22b%22+%25s
              runbook: docs/runbooks.md#collexportmismatch
              runbook_url: http://a:1/runbooks#collexportmismatch

  - name: a failed job has lost a rank, and its silence is no second page
    interval: 1m
    input_series:
      - series: collexport_finding{instance="a:1", training_job="llama", kind="rank_lost", cause="unknown", rank="5", node="c"}
        values: 1x3
      - series: collexport_job_state{instance="a:1", training_job="llama", state="failed"}
        values: 1x3
      - series: collexport_silence_seconds{instance="a:1", training_job="llama"}
        values: 0+60x3
    alert_rule_test:
      - eval_time: 3m
        alertname: CollexportRankLost
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama, kind: rank_lost, cause: unknown, rank: "5", node: c}
            exp_annotations:
              summary: llama has lost rank 5 (c)
              description: Read that rank's error and its node's kernel log, then restart.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportranklost
              runbook_url: http://a:1/runbooks#collexportranklost
      - {eval_time: 3m, alertname: CollexportJobSilent, exp_alerts: []}
      - {eval_time: 3m, alertname: CollexportJobFailed, exp_alerts: []}

  - name: wrong network settings
    interval: 1m
    input_series:
      - series: collexport_finding{instance="a:1", training_job="llama", kind="network_config", cause="unknown", rank="1", node="a"}
        values: 1
    alert_rule_test:
      - eval_time: 0m
        alertname: CollexportNetworkConfig
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama, kind: network_config, cause: unknown, rank: "1", node: a}
            exp_annotations:
              summary: llama has wrong network settings on rank 1 (a)
              description: Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportnetworkconfig
              runbook_url: http://a:1/runbooks#collexportnetworkconfig

  - name: dropped events are one alert for the job, also if they came before the first scrape
    interval: 1m
    input_series:
      - series: collexport_events_dropped_total{instance="a:1", training_job="llama", rank="0"}
        values: 7x30
      - series: collexport_events_dropped_total{instance="a:1", training_job="llama", rank="1"}
        values: 9x10 900x10 stale 900x7
      - series: collexport_rank_info{instance="a:1", training_job="llama", rank="0", node="a"}
        values: 1x30
      - series: collexport_rank_info{instance="a:1", training_job="llama", rank="1", node="b"}
        values: 1x30
      - series: collexport_job_state{instance="a:1", training_job="llama", state="unknown"}
        values: 1x30
    alert_rule_test:
      - eval_time: 2m
        alertname: CollexportEventsDropped
        exp_alerts: &dropped
          - exp_labels: {severity: warning, instance: "a:1", training_job: llama}
            exp_annotations:
              summary: llama drops events, most on rank 1 (b), so a culprit could go unseen
              description: Raise COLLEXPORT_QUEUE_SIZE, and check that the hub keeps up.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexporteventsdropped
              runbook_url: http://a:1/runbooks#collexporteventsdropped
      - {eval_time: 9m, alertname: CollexportEventsDropped, exp_alerts: []}
      - {eval_time: 13m, alertname: CollexportEventsDropped, exp_alerts: *dropped}
      - {eval_time: 20m, alertname: CollexportEventsDropped, exp_alerts: []}
      # Five minutes after a failed scrape.
      - {eval_time: 27m, alertname: CollexportEventsDropped, exp_alerts: []}

  - name: a job falls silent, and is heard again
    interval: 1m
    input_series:
      - series: collexport_silence_seconds{instance="a:1", training_job="llama"}
        values: 0.5 30 90 0.5x3
      - series: collexport_job_state{instance="a:1", training_job="llama", state="unknown"}
        values: 0 1 1 0
      - series: collexport_job_state{instance="a:1", training_job="llama", state="finished"}
        values: 0x3
      - series: collexport_rank_info{instance="a:1", training_job="llama", rank="0", node="a"}
        values: 1x3
    alert_rule_test:
      - {eval_time: 1m, alertname: CollexportJobSilent, exp_alerts: []}
      - eval_time: 2m
        alertname: CollexportJobSilent
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:1", training_job: llama}
            exp_annotations:
              summary: No rank of llama has been heard for 1m 30s; begin with rank 0 (a)
              description: Ask the scheduler whether the job runs, then check its nodes and their way to the hub.
              page: http://a:1/?job=llama
              runbook: docs/runbooks.md#collexportjobsilent
              runbook_url: http://a:1/runbooks#collexportjobsilent
      - {eval_time: 5m, alertname: CollexportJobSilent, exp_alerts: []}

  - name: a job that finishes, is preempted or goes with its hub raises nothing
    interval: 1m
    input_series:
      - series: collexport_job_state{instance="a:1", training_job="done", state="finished"}
        values: 0 1 1 1 1 stale
      - series: collexport_silence_seconds{instance="a:1", training_job="done"}
        values: 0+60x4 stale
      - series: collexport_events_dropped_total{instance="a:1", training_job="done", rank="0"}
        values: 0 5 5 5 5 stale
      - series: collexport_job_state{instance="a:1", training_job="preempted", state="stopped"}
        values: 0 1 1 1 1 stale
      - series: collexport_silence_seconds{instance="a:1", training_job="preempted"}
        values: 0+60x4 stale
      - series: collexport_job_state{training_job="cancelled", instance="a:1", state="healthy"}
        values: 1 stale
      - series: collexport_silence_seconds{training_job="cancelled", instance="a:1"}
        values: 0.5 stale
      - series: up{instance="a:1"}
        values: 1 0x9
    promql_expr_test:
      - {eval_time: 10m, expr: "count_over_time(ALERTS[11m])", exp_samples: []}
