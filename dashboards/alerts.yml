# Written by `make dashboards` from dashboards/alerts.py.
groups:
- name: collexport
  rules:
  - alert: CollexportGcStraggler
    expr: |
      collexport_finding_lost_ratio{kind="straggler", cause="gc"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause="gc"}) > 8
      or
      max without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause="gc"})
        and count without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause="gc"}) > 8
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        Garbage collection on {{ if $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{
        . }}){{ end }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }} costs {{ $labels.training_job
        }} {{ $value | humanizePercentage }} of its time
      description: Collect on all ranks at the same step, with collexport.planned_gc().
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportgcstraggler
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportgcstraggler
  - alert: CollexportStraggler
    expr: |
      collexport_finding_lost_ratio{kind="straggler", cause!="gc"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause!="gc"}) > 8
      or
      max without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause!="gc"})
        and count without (rank, node) (collexport_finding_lost_ratio{kind="straggler", cause!="gc"}) > 8
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        Waiting for {{ if $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{ . }}){{ end
        }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }} costs {{ $labels.training_job
        }} {{ $value | humanizePercentage }} of its time: {{ if eq $labels.cause "gc" }}garbage collection{{
        else if eq $labels.cause "data_loading" }}slow data loading{{ else if eq $labels.cause "checkpoint"
        }}saving checkpoints{{ else if eq $labels.cause "compiling" }}recompiling{{ else if eq $labels.cause
        "cpu_starved" }}no free core{{ else if eq $labels.cause "gil_contention" }}another thread holds
        the GIL{{ else if eq $labels.cause "blocked" }}sleep, I/O or a lock{{ else if eq $labels.cause
        "compute" }}more compute than its peers{{ else if eq $labels.cause "hardware" }}a fault of its
        GPU{{ else }}an unknown cause{{ end }}
      description: >-
        {{ if eq $labels.cause "gc" }}Collect on all ranks at the same step, with collexport.planned_gc().{{
        else if eq $labels.cause "data_loading" }}Use more workers and prefetching; check the storage.{{
        else if eq $labels.cause "checkpoint" }}Save less often, or asynchronously.{{ else if eq $labels.cause
        "compiling" }}Find the failing guard with TORCH_LOGS=recompiles.{{ else if eq $labels.cause "cpu_starved"
        }}Look for other load or a CPU limit on the node.{{ else if eq $labels.cause "gil_contention"
        }}Move that thread's work to a process.{{ else if eq $labels.cause "blocked" }}Take the wait out
        of the step; the hub's page has the line.{{ else if eq $labels.cause "compute" }}Spread the work;
        if it is equal, look for throttling.{{ else if eq $labels.cause "hardware" }}Drain the node; the
        hub's page says what is wrong.{{ else }}Profile the rank with py-spy; the hub's page has its pid.{{
        end }}
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportstraggler
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportstraggler
  - alert: CollexportRotatingGc
    expr: collexport_finding_lost_ratio{kind="rotating", cause="gc"}
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        Garbage collection on a different rank and node each time costs {{ $labels.training_job }} {{
        $value | humanizePercentage }} of its time
      description: Collect on all ranks at the same step, with collexport.planned_gc().
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportrotatinggc
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportrotatinggc
  - alert: CollexportRotatingDelay
    expr: collexport_finding_lost_ratio{kind="rotating", cause!="gc"}
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        Waiting for a different rank and node each time costs {{ $labels.training_job }} {{ $value | humanizePercentage
        }} of its time: {{ if eq $labels.cause "gc" }}garbage collection{{ else if eq $labels.cause "data_loading"
        }}slow data loading{{ else if eq $labels.cause "checkpoint" }}saving checkpoints{{ else if eq
        $labels.cause "compiling" }}recompiling{{ else if eq $labels.cause "cpu_starved" }}no free core{{
        else if eq $labels.cause "gil_contention" }}another thread holds the GIL{{ else if eq $labels.cause
        "blocked" }}sleep, I/O or a lock{{ else if eq $labels.cause "compute" }}more compute than its
        peers{{ else if eq $labels.cause "hardware" }}a fault of its GPU{{ else }}an unknown cause{{ end
        }}
      description: >-
        {{ if eq $labels.cause "gc" }}Collect on all ranks at the same step, with collexport.planned_gc().{{
        else if eq $labels.cause "data_loading" }}Use more workers and prefetching; check the storage.{{
        else if eq $labels.cause "checkpoint" }}Save less often, or asynchronously.{{ else if eq $labels.cause
        "compiling" }}Find the failing guard with TORCH_LOGS=recompiles.{{ else if eq $labels.cause "cpu_starved"
        }}Look for other load or a CPU limit on the node.{{ else if eq $labels.cause "gil_contention"
        }}Move that thread's work to a process.{{ else if eq $labels.cause "blocked" }}Take the wait out
        of the step; the hub's page has the line.{{ else if eq $labels.cause "compute" }}Spread the work;
        if it is equal, look for throttling.{{ else if eq $labels.cause "hardware" }}Drain the node; the
        hub's page says what is wrong.{{ else }}Profile the rank with py-spy; the hub's page has its pid.{{
        end }}
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportrotatingdelay
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportrotatingdelay
  - alert: CollexportSlowTransfer
    expr: |
      collexport_finding_lost_ratio{kind="slow_transfer"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding_lost_ratio{kind="slow_transfer"}) > 8
      or
      max without (rank, node) (collexport_finding_lost_ratio{kind="slow_transfer"})
        and count without (rank, node) (collexport_finding_lost_ratio{kind="slow_transfer"}) > 8
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        A slow link at {{ if $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{ . }}){{
        end }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }} costs {{ $labels.training_job
        }} {{ $value | humanizePercentage }} of its time
      description: Check the links' error counters, speed and other traffic.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportslowtransfer
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportslowtransfer
  - alert: CollexportBottleneck
    expr: collexport_finding_lost_ratio{kind="bottleneck"}
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        A bottleneck on all ranks costs {{ $labels.training_job }} {{ $value | humanizePercentage }} of
        its time: {{ if eq $labels.cause "gc" }}garbage collection{{ else if eq $labels.cause "data_loading"
        }}slow data loading{{ else if eq $labels.cause "checkpoint" }}saving checkpoints{{ else if eq
        $labels.cause "compiling" }}recompiling{{ else if eq $labels.cause "cpu_starved" }}no free core{{
        else if eq $labels.cause "gil_contention" }}another thread holds the GIL{{ else if eq $labels.cause
        "blocked" }}sleep, I/O or a lock{{ else if eq $labels.cause "compute" }}more compute than its
        peers{{ else if eq $labels.cause "hardware" }}a fault of its GPU{{ else }}an unknown cause{{ end
        }}
      description: >-
        {{ if eq $labels.cause "gc" }}Collect on all ranks at the same step, with collexport.planned_gc().{{
        else if eq $labels.cause "data_loading" }}Use more workers and prefetching; check the storage.{{
        else if eq $labels.cause "checkpoint" }}Save less often, or asynchronously.{{ else if eq $labels.cause
        "compiling" }}Find the failing guard with TORCH_LOGS=recompiles.{{ else if eq $labels.cause "cpu_starved"
        }}Look for other load or a CPU limit on the node.{{ else if eq $labels.cause "gil_contention"
        }}Move that thread's work to a process.{{ else if eq $labels.cause "blocked" }}Take the wait out
        of the step; the hub's page has the line.{{ else if eq $labels.cause "compute" }}Spread the work;
        if it is equal, look for throttling.{{ else if eq $labels.cause "hardware" }}Drain the node; the
        hub's page says what is wrong.{{ else }}Profile the rank with py-spy; the hub's page has its pid.{{
        end }}
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportbottleneck
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportbottleneck
  - alert: CollexportSlowdown
    expr: max without (cause) (collexport_finding_lost_ratio{kind="slowdown"})
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        Steps have become slower, which costs {{ $labels.training_job }} {{ $value | humanizePercentage
        }} of its time
      description: See on the hub's page since when, and which share has grown.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportslowdown
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportslowdown
  - alert: CollexportLongWait
    expr: |
      (collexport_finding{kind="hang"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding{kind="hang"}) > 8
      or
      max without (rank, node) (collexport_finding{kind="hang"})
        and count without (rank, node) (collexport_finding{kind="hang"}) > 8
      )
      unless ignoring (kind, rank, node, cause, state) collexport_job_state{state=~"hung|failed"} == 1
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        {{ $labels.training_job }} stands still but may go on, {{ if or $labels.rank (printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query) }}waiting for {{ if
        $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{ . }}){{ end }}{{ else }}{{ with
        printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }}{{ else }}and no single
        rank is to blame{{ end }}
      description: Read the stack on the hub's page. Mark an intended wait with collexport.expect_wait().
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportlongwait
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportlongwait
  - alert: CollexportHang
    expr: |
      (collexport_finding{kind="hang"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding{kind="hang"}) > 8
      or
      max without (rank, node) (collexport_finding{kind="hang"})
        and count without (rank, node) (collexport_finding{kind="hang"}) > 8
      )
      and ignoring (kind, rank, node, cause, state) collexport_job_state{state=~"hung|failed"} == 1
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: >-
        {{ $labels.training_job }} hangs, {{ if or $labels.rank (printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query) }}waiting for {{ if
        $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{ . }}){{ end }}{{ else }}{{ with
        printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }}{{ else }}and no single
        rank is to blame{{ end }}
      description: Read the stack on the hub's page, then restart the job.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexporthang
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexporthang
  - alert: CollexportMismatch
    expr: |
      collexport_finding{kind="mismatch"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding{kind="mismatch"}) > 8
      or
      max without (rank, node) (collexport_finding{kind="mismatch"})
        and count without (rank, node) (collexport_finding{kind="mismatch"}) > 8
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: >-
        {{ $labels.training_job }} has a mismatched collective on {{ if $labels.rank }}rank {{ $labels.rank
        }}{{ with $labels.node }} ({{ . }}){{ end }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }}
      description: Stop the job, and make all ranks issue the same call.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportmismatch
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportmismatch
  - alert: CollexportRankLost
    expr: |
      collexport_finding{kind="rank_lost"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding{kind="rank_lost"}) > 8
      or
      max without (rank, node) (collexport_finding{kind="rank_lost"})
        and count without (rank, node) (collexport_finding{kind="rank_lost"}) > 8
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: >-
        {{ $labels.training_job }} has lost {{ if $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node
        }} ({{ . }}){{ end }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }}
      description: Read that rank's error and its node's kernel log, then restart.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportranklost
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportranklost
  - alert: CollexportNetworkConfig
    expr: |
      collexport_finding{kind="network_config"}
        unless ignoring (rank, node) count without (rank, node) (collexport_finding{kind="network_config"}) > 8
      or
      max without (rank, node) (collexport_finding{kind="network_config"})
        and count without (rank, node) (collexport_finding{kind="network_config"}) > 8
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        {{ $labels.training_job }} has wrong network settings on {{ if $labels.rank }}rank {{ $labels.rank
        }}{{ with $labels.node }} ({{ . }}){{ end }}{{ else }}{{ with printf `collexport_finding{instance=%[1]q,training_job=%[2]q,kind=%[3]q,cause=%[4]q,rank!=""}`
        $labels.instance $labels.training_job $labels.kind $labels.cause | query }}{{ len . }} ranks such
        as {{ with sortByLabel "rank" . | first }}rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}{{ else }}ranks that cannot be named{{ end }}{{ end }}
      description: Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportnetworkconfig
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportnetworkconfig
  - alert: CollexportEventsDropped
    expr: |
      sum without (rank) (
        increase(collexport_events_dropped_total[5m]) > 0
        or collexport_events_dropped_total > 0 unless collexport_events_dropped_total offset 5m
      )
      and ignoring (state) collexport_job_state{state!~"finished|failed|stopped"} == 1
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: >-
        {{ $labels.training_job }} drops events{{ range printf `topk(1, collexport_events_dropped_total{instance=%[1]q,training_job=%[2]q})
        * on (rank) group_left (node) collexport_rank_info{instance=%[1]q,training_job=%[2]q}` $labels.instance
        $labels.training_job | query }}, most on rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ .
        }}){{ end }}{{ end }}, so a culprit could go unseen
      description: Raise COLLEXPORT_QUEUE_SIZE, and check that the hub keeps up.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexporteventsdropped
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexporteventsdropped
  - alert: CollexportJobFailed
    expr: |
      collexport_job_state{state="failed"} == 1
      unless ignoring (kind, rank, node, cause, state) collexport_finding{kind=~"hang|mismatch|rank_lost"}
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: >-
        {{ $labels.training_job }} has failed or was killed, and no single rank is to blame
      description: Read the job's log, and ask the scheduler whether it ran out of memory or time.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportjobfailed
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportjobfailed
  - alert: CollexportJobSilent
    expr: |
      collexport_silence_seconds > 60
      unless ignoring (state) collexport_job_state{state=~"finished|failed|stopped"} == 1
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: >-
        No rank of {{ $labels.training_job }} has been heard for {{ $value | humanizeDuration }}{{ range
        printf `collexport_rank_info{instance=%[1]q,training_job=%[2]q,rank="0"}` $labels.instance $labels.training_job
        | query }}; begin with rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ . }}){{ end }}{{ end
        }}
      description: Ask the scheduler whether the job runs, then check its nodes and their way to the hub.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportjobsilent
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportjobsilent
  - alert: CollexportJobUnknown
    expr: |
      collexport_job_state{state="unknown"} == 1
      unless ignoring (state) collexport_silence_seconds > 60
    for: 5m
    keep_firing_for: 2m
    labels:
      severity: info
    annotations:
      summary: >-
        collexport cannot tell whether {{ $labels.training_job }} is healthy
      description: The job may be fine. The report's summary says what collexport cannot see.
      page: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/?job={{ $labels.training_job | urlquery }}
      runbook: docs/runbooks.md#collexportjobunknown
      runbook_url: >-
        {{ with printf `collexport_job_info{instance=%[1]q,training_job=%[2]q,public_url!=""}` $labels.instance
        $labels.training_job | query }}{{ first . | label "public_url" }}{{ else }}http://{{ $labels.instance
        }}{{ end }}/runbooks#collexportjobunknown
