"""Holds the dashboard's PromQL queries.

Two jobs with hubs of their own can share a name, so no query sums over `instance`. A plain `topk` would
choose anew at each step and draw hundreds of lines, so the series are chosen once, for the whole range.
"""

from collections.abc import Callable

from collexport.export.notices import STOPPING_KINDS
from collexport.export.worst_ranks import OTHER
from dashboards.advice import KINDS_WITH_CAUSE

# About this many lines can be told apart by their colour.
TOP = 8
# Culprits are drawn beside the top ones: a fault of the last minutes is small in the sum over a day.
CULPRITS = 4
MAX_TABLE_ROWS = 40

_DELAY = "collexport_caused_delay_seconds_total"
_PAUSE = "collexport_gc_pause_seconds_total"
_DURATION = "collexport_collective_duration_seconds"
_BYTES = "collexport_collective_bytes_total"
_COST = "collexport_finding_lost_ratio"
_RANK = "instance, rank"
_TRAFFIC = "instance, operation, group"
_FINDING = "instance, training_job, kind, cause"


def _of_job(metric: str, *matchers: str) -> str:
    return metric + "{" + ", ".join(['training_job="$job"', 'instance=~"$hub"', *matchers]) + "}"


def _rate(metric: str, *matchers: str) -> str:
    return f"rate({_of_job(metric, *matchers)}[$__rate_interval])"


def _top(labels: str, metric: str, *matchers: str) -> str:
    return f"topk({TOP}, sum by ({labels}) (increase({_of_job(metric, *matchers)}[$__range] @ end())))"


def _culprits(*matchers: str) -> str:
    """Select the active culprits, for which the reader was paged, and then the costliest past ones."""
    costs = _of_job(_COST, 'rank!=""', *matchers)
    ranked = f"{costs} @ end() + 1 or max_over_time({costs}[$__range] @ end())"
    return f"topk({CULPRITS}, max by ({_RANK}) ({ranked}))"


def _with_node(series: str) -> str:
    # A restart can move a rank, and two matches would fail the whole query.
    nodes = f"topk by ({_RANK}) (1, {_of_job('collexport_rank_info')})"
    return f"({series})\n* on ({_RANK}) group_left (node) {nodes}"


def _relabel(series: str, label: str, sources: str, pattern: str, replacement: str) -> str:
    """`pattern` is matched against the labels `sources`, joined by colons."""
    names = ", ".join(f'"{name}"' for name in sources.split(":"))
    joined = f'label_join({series}, "{label}", ":", {names})'
    return f'label_replace({joined}, "{label}", "{replacement}", "{label}", "{pattern}")'


def _with_why(findings: str) -> str:
    """Add the label `why`, which is the key of the finding's advice."""
    return _relabel(findings, "why", "kind:cause", f"(?:{'|'.join(KINDS_WITH_CAUSE)}):(.*)|(.*):.*", "$1$2")


def _with_headline(findings: str) -> str:
    findings = f'label_replace({_with_why(findings)}, "rank", "all", "kind", "bottleneck")'
    named = _relabel(findings, "headline", "rank:why:node", r"(\\d+):(\\w+):(.*)", "rank $1 ($3): $2")
    # A rank that has never reported has no node.
    named = f'label_replace({named}, "headline", "$1$2", "headline", "(rank [0-9]+) [(][)](.*)")'
    named = f'label_replace({named}, "headline", "all ranks: $1", "headline", "all:(.*):")'
    return f'label_replace({named}, "headline", "no single rank: $1", "headline", ":(.*):")'


def _with_page(series: str) -> str:
    """Add the label `public_url`. A hub that has none is linked by the address at which it is scraped."""
    public = 'on (instance, training_job) group_left (public_url) collexport_job_info{public_url!=""}'
    scraped = f'label_replace({series}, "public_url", "http://$1", "instance", "(.*)")'
    return f"{series} * {public}\nor ignoring (public_url) {scraped}"


def _few_of_each(findings: str) -> str:
    """Keeps a finding with many ranks from crowding out the others."""
    return f"topk by ({_FINDING}) ({CULPRITS}, {findings})"


def _by_urgency(read: Callable[[str], str]) -> str:
    """Select the findings' costs, ranking what has stopped the job above all that slows it."""
    stopping = _of_job(_COST, 'kind=~"' + "|".join(STOPPING_KINDS) + '"')
    return f"{read(stopping)} + 1 or {read(_of_job(_COST))}"


JOBS = "label_values(collexport_job_state, training_job)"
HUBS = 'label_values(collexport_job_state{training_job="$job"}, instance)'

STATE = f"{_of_job('collexport_job_state')} == 1"
LOST = _of_job("collexport_lost_ratio")
HEADLINES = f"sort_desc({_with_headline(f'topk(2, {_by_urgency(str)})')})"
_NAMED = 'collexport_finding{rank!=""}'
_SIZES = f'count_values by ({_FINDING}) ("ranks", count by ({_FINDING}) ({_NAMED}))'
_SIZED = f'{_COST} * on ({_FINDING}) group_left (ranks) {_SIZES}\nor {_COST}{{rank=""}}'
ALL_FINDINGS = _with_why(f"topk({MAX_TABLE_ROWS}, {_few_of_each(_with_page(f'({_SIZED})'))})")
_EVER_FOUND = _by_urgency("max_over_time({}[$__range] @ end())".format)
FINDINGS_OVER_TIME = _with_headline(
    f"{_of_job('collexport_finding')}\nand topk({TOP}, {_few_of_each(_EVER_FOUND)})"
)

_STEPS = "collexport_step_duration_seconds"
STEP_SECONDS = f"{_rate(f'{_STEPS}_sum')} / ({_rate(f'{_STEPS}_count')} > 0)"
_TIME = _rate("collexport_time_seconds_total")
SHARES = f"{_TIME} / ignoring (activity) group_left () (sum without (activity) ({_TIME}) > 0)"

DELAY_BY_RANK = _with_node(
    f"sum by ({_RANK}) ({_rate(_DELAY)})\nand ({_top(_RANK, _DELAY)}\nor {_culprits()})"
)
DELAY_OF_ALL = f"sum by (instance) ({_rate(_DELAY)})"
DELAY_BY_CAUSE = f"sum by (instance, cause) ({_rate(_DELAY)})"

_FULL = 'generation="2"'
_ONE_RANK = f'rank!="{OTHER}"'
_GC_CULPRITS = _culprits('cause="gc"')
PAUSES = _with_node(
    f"{_rate(_PAUSE)} and on ({_RANK}, generation) {_top(f'{_RANK}, generation', _PAUSE, _ONE_RANK)}\n"
    f"or {_rate(_PAUSE, _FULL)} and on ({_RANK}) {_GC_CULPRITS}"
)
PAUSES_OF_MEDIAN_RANK = f"quantile by (instance) (0.5, sum by ({_RANK}) ({_rate(_PAUSE, _ONE_RANK)}))"
FULL_PAUSE_LENGTH = _with_node(
    f"{_rate(_PAUSE, _FULL)} / ({_rate('collexport_gc_collections_total', _FULL)} > 0)\n"
    f"and on ({_RANK}) ({_top(_RANK, _PAUSE, _FULL)}\nor {_GC_CULPRITS})"
)


def latency(quantile: float) -> str:
    buckets = f"sum by ({_TRAFFIC}, le) ({_rate(f'{_DURATION}_bucket')})"
    return f"histogram_quantile({quantile}, {buckets})\nand {_top(_TRAFFIC, f'{_DURATION}_sum')}"


THROUGHPUT = f"sum by ({_TRAFFIC}) ({_rate(_BYTES)})\nand {_top(_TRAFFIC, _BYTES)}"
_TRANSFER = "collexport_transfer_seconds_total"
TRANSFER_TIME = f"sum by ({_TRAFFIC}) ({_rate(_TRANSFER)})\nand {_top(_TRAFFIC, _TRANSFER)}"

WORLD_SIZE = _of_job("collexport_world_size")
RANKS_REPORTING = _of_job("collexport_ranks_reporting")
# Where most ranks share one series, they cannot be counted.
_SHARED_SERIES = _of_job("collexport_rank_info", f'rank="{OTHER}"')
RANKS_MOVING = (
    f"sum by (instance) ({_rate('collexport_collectives_total')} > bool 0)\n"
    f"unless on (instance) {_SHARED_SERIES}"
)
SILENCE = _of_job("collexport_silence_seconds")
EVENTS_DROPPED = f"sum by (instance) ({_rate('collexport_events_dropped_total')})"
SPANS_DROPPED = _rate("collexport_spans_dropped_total")
_ITS_HUBS = f"last_over_time({LOST}[$__range] @ end())"
SCRAPE_SECONDS = f"(scrape_duration_seconds and up == 1) and on (job, instance) {_ITS_HUBS}"
