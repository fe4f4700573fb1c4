groups:
  - name: collexport
    rules:
      # No `for`: the hub reports a finding only once the delay has repeated.
      - alert: CollexportGcStraggler
        expr: collexport_finding_lost_ratio{kind="straggler", cause="gc"}
        labels:
          severity: warning
        annotations:
          summary: >-
            Garbage collection on rank {{ $labels.rank }} ({{ $labels.node }}) costs
            {{ $labels.training_job }} {{ $value | humanizePercentage }} of its time
          runbook: docs/findings.md#collexportgcstraggler
