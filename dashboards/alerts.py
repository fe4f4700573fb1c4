"""Defines the alert rules. Few need a `for`, since the hub reports a finding only once it is sure."""

from collexport.export.notices import REMEDIES, SILENT_SECONDS, STOPPING_KINDS, STUCK_STATES, UNKNOWN_SECONDS
from collexport.report import ENDED_STATES
from dashboards.advice import BY_CAUSE, BY_KIND

# Up to a node's worth of culprits get an alert each. More share one, so that no finding floods the pager.
MAX_ALERTS_PER_FINDING = 8
# An alert outlasts one failed scrape, even at Prometheus's default of one scrape a minute.
KEEP_FIRING_FOR = "2m"
# Drops come in bursts, and their alert should not resolve between two.
DROPS_WINDOW = "5m"

_ENDED = "|".join(ENDED_STATES)
_JOB = "{{ $labels.training_job }}"
_COST = "{{ $value | humanizePercentage }} of its time"
# A rank that has never reported has no node.
_NAMED = "rank {{ .Labels.rank }}{{ with .Labels.node }} ({{ . }}){{ end }}"
_HANG = 'collexport_finding{kind="hang"}'
_OF_SAME_JOB = "ignoring (kind, rank, node, cause, state)"
_IS_STUCK = f'{_OF_SAME_JOB} collexport_job_state{{state=~"{"|".join(STUCK_STATES)}"}} == 1'
_IS_SILENT = f"collexport_silence_seconds > {SILENT_SECONDS}"


def _ask(query: str, *labels: str) -> str:
    """Build a query for an alert's template. `%s` stands for matchers on the alert's job and `labels`."""
    names = ("instance", "training_job", *labels)
    matchers = ",".join(f"{name}=%[{number}]q" for number, name in enumerate(names, 1))
    return f"printf `{query.replace('%s', matchers)}` {' '.join(f'$labels.{n}' for n in names)} | query"


_CULPRITS = _ask('collexport_finding{%s,rank!=""}', "kind", "cause")
_WHO = (
    "{{ if $labels.rank }}rank {{ $labels.rank }}{{ with $labels.node }} ({{ . }}){{ end }}"
    "{{ else }}{{ with " + _CULPRITS + " }}{{ len . }} ranks such as "
    '{{ with sortByLabel "rank" . | first }}' + _NAMED + "{{ end }}"
    "{{ else }}ranks that cannot be named{{ end }}{{ end }}"
)
_PUBLIC_URL = _ask('collexport_job_info{%s,public_url!=""}')
_HUB = (
    "{{ with " + _PUBLIC_URL + ' }}{{ first . | label "public_url" }}'
    "{{ else }}http://{{ $labels.instance }}{{ end }}"
)


def _by_cause(texts: dict[str, str]) -> str:
    """Build a template that picks the text for the alert's cause."""
    causes = [cause for cause in texts if cause != "unknown"]
    cases = " ".join(f'if eq $labels.cause "{cause}" }}}}{texts[cause]}{{{{ else' for cause in causes)
    return "{{ " + cases + " }}" + texts["unknown"] + "{{ end }}"


_WHY = _by_cause({cause: advice.why for cause, advice in BY_CAUSE.items()})
_REMEDY = _by_cause({cause: advice.remedy for cause, advice in BY_CAUSE.items()})


def _few(series: str) -> str:
    many = f"count without (rank, node) ({series}) > {MAX_ALERTS_PER_FINDING}"
    return (
        f"{series}\n  unless ignoring (rank, node) {many}\n"
        f"or\nmax without (rank, node) ({series})\n  and {many}\n"
    )


def _slow(matchers: str) -> str:
    return f"collexport_finding_lost_ratio{{{matchers}}}"


def _rule(
    name: str, severity: str, expression: str, summary: str, remedy: str, wait: str | None = None
) -> dict[str, object]:
    return {
        "alert": name,
        "expr": expression,
        **({"for": wait} if wait else {}),
        "keep_firing_for": KEEP_FIRING_FOR,
        "labels": {"severity": severity},
        "annotations": {
            "summary": summary,
            "description": remedy,
            "page": _HUB + "/?job={{ $labels.training_job | urlquery }}",
            "runbook": f"docs/runbooks.md#{name.lower()}",
            "runbook_url": f"{_HUB}/runbooks#{name.lower()}",
        },
    }


def _of_kind(name: str, severity: str, kind: str, summary: str) -> dict[str, object]:
    return _rule(name, severity, _few(f'collexport_finding{{kind="{kind}"}}'), summary, BY_KIND[kind].remedy)


def _events_dropped() -> dict[str, object]:
    dropped = "collexport_events_dropped_total"
    worst = _ask(f"topk(1, {dropped}{{%s}}) * on (rank) group_left (node) collexport_rank_info{{%s}}")
    return _rule(
        "CollexportEventsDropped",
        "warning",
        # `increase` does not see what was dropped before the first scrape.
        f"sum without (rank) (\n  increase({dropped}[{DROPS_WINDOW}]) > 0\n"
        f"  or {dropped} > 0 unless {dropped} offset {DROPS_WINDOW}\n)\n"
        f'and ignoring (state) collexport_job_state{{state!~"{_ENDED}"}} == 1\n',
        _JOB + " drops events{{ range " + worst + " }}, most on " + _NAMED + "{{ end }}, "
        "so a culprit could go unseen",
        "Raise COLLEXPORT_QUEUE_SIZE, and check that the hub keeps up.",
        wait="1m",  # Otherwise one failed scrape would later make old drops look new.
    )


def _job_silent() -> dict[str, object]:
    first = _ask('collexport_rank_info{%s,rank="0"}')
    return _rule(
        "CollexportJobSilent",
        "critical",
        f'{_IS_SILENT}\nunless ignoring (state) collexport_job_state{{state=~"{_ENDED}"}} == 1\n',
        "No rank of " + _JOB + " has been heard for {{ $value | humanizeDuration }}"
        "{{ range " + first + " }}; begin with " + _NAMED + "{{ end }}",
        REMEDIES["job_silent"],
    )


def _hangs() -> list[dict[str, object]]:
    """A `hang` is critical only once the job is stuck. Until then the rank that it names is working."""
    named = "{{ if or $labels.rank (" + _CULPRITS + ") }}waiting for " + _WHO
    whom = named + "{{ else }}and no single rank is to blame{{ end }}"
    return [
        _rule(
            "CollexportLongWait",
            "warning",
            f"({_few(_HANG)})\nunless {_IS_STUCK}\n",
            f"{_JOB} stands still but may go on, {whom}",
            "Read the stack on the hub's page. Mark an intended wait with collexport.expect_wait().",
        ),
        _rule(
            "CollexportHang",
            "critical",
            f"({_few(_HANG)})\nand {_IS_STUCK}\n",
            f"{_JOB} hangs, {whom}",
            BY_KIND["hang"].remedy,
        ),
    ]


def _job_failed() -> dict[str, object]:
    explained = f'collexport_finding{{kind=~"{"|".join(STOPPING_KINDS)}"}}'
    return _rule(
        "CollexportJobFailed",
        "critical",
        f'collexport_job_state{{state="failed"}} == 1\nunless {_OF_SAME_JOB} {explained}\n',
        f"{_JOB} has failed or was killed, and no single rank is to blame",
        REMEDIES["job_failed"],
    )


def _job_unknown() -> dict[str, object]:
    """Some sound jobs are `unknown` for their whole life, so this must not look like a fault of the job."""
    return _rule(
        "CollexportJobUnknown",
        "info",
        f'collexport_job_state{{state="unknown"}} == 1\nunless ignoring (state) {_IS_SILENT}\n',
        f"collexport cannot tell whether {_JOB} is healthy",
        REMEDIES["job_unknown"],
        wait=f"{UNKNOWN_SECONDS // 60}m",
    )


def rules() -> list[dict[str, object]]:
    return [
        _rule(
            "CollexportGcStraggler",
            "warning",
            _few(_slow('kind="straggler", cause="gc"')),
            f"Garbage collection on {_WHO} costs {_JOB} {_COST}",
            BY_CAUSE["gc"].remedy,
        ),
        _rule(
            "CollexportStraggler",
            "warning",
            _few(_slow('kind="straggler", cause!="gc"')),
            f"Waiting for {_WHO} costs {_JOB} {_COST}: {_WHY}",
            _REMEDY,
        ),
        _rule(
            "CollexportRotatingGc",
            "warning",
            _slow('kind="rotating", cause="gc"'),
            f"Garbage collection on a different rank and node each time costs {_JOB} {_COST}",
            BY_CAUSE["gc"].remedy,
        ),
        _rule(
            "CollexportRotatingDelay",
            "warning",
            _slow('kind="rotating", cause!="gc"'),
            f"Waiting for a different rank and node each time costs {_JOB} {_COST}: {_WHY}",
            _REMEDY,
        ),
        _rule(
            "CollexportSlowTransfer",
            "warning",
            _few(_slow('kind="slow_transfer"')),
            f"A slow link at {_WHO} costs {_JOB} {_COST}",
            BY_KIND["slow_transfer"].remedy,
        ),
        _rule(
            "CollexportBottleneck",
            "warning",
            _slow('kind="bottleneck"'),
            f"A bottleneck on all ranks costs {_JOB} {_COST}: {_WHY}",
            _REMEDY,
        ),
        _rule(
            "CollexportSlowdown",
            "warning",
            # The cause can change while the slowdown lasts, and that must not make a second alert.
            "max without (cause) (" + _slow('kind="slowdown"') + ")",
            f"Steps have become slower, which costs {_JOB} {_COST}",
            BY_KIND["slowdown"].remedy,
        ),
        *_hangs(),
        _of_kind(
            "CollexportMismatch", "critical", "mismatch", f"{_JOB} has a mismatched collective on {_WHO}"
        ),
        _of_kind("CollexportRankLost", "critical", "rank_lost", f"{_JOB} has lost {_WHO}"),
        _of_kind(
            "CollexportNetworkConfig",
            "warning",
            "network_config",
            f"{_JOB} has wrong network settings on {_WHO}",
        ),
        _events_dropped(),
        _job_failed(),
        _job_silent(),
        _job_unknown(),
    ]
