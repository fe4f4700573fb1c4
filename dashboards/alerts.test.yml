# promtool test rules dashboards/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: fires for a GC straggler, and stops with the finding
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{training_job="llama", kind="straggler", cause="gc", rank="3", node="b"}
        values: 0.41 0.41 stale
    alert_rule_test:
      - eval_time: 1m
        alertname: CollexportGcStraggler
        exp_alerts:
          - exp_labels: {severity: warning, training_job: llama, kind: straggler, cause: gc, rank: "3", node: b}
            exp_annotations:
              summary: Garbage collection on rank 3 (b) costs llama 41% of its time
              runbook: docs/findings.md#collexportgcstraggler
      - eval_time: 3m
        alertname: CollexportGcStraggler
        exp_alerts: []

  - name: does not fire for another cause, or when no rank is to blame
    interval: 1m
    input_series:
      - series: collexport_finding_lost_ratio{training_job="llama", kind="straggler", cause="unknown", rank="3"}
        values: 0.41 0.41
      - series: collexport_finding_lost_ratio{training_job="llama", kind="rotating", cause="gc"}
        values: 0.41 0.41
    alert_rule_test:
      - eval_time: 1m
        alertname: CollexportGcStraggler
        exp_alerts: []
