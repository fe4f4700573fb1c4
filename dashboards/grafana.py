"""Defines the Grafana dashboard's panels and their order."""

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard as parts
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import table

from collexport.export.notices import STOPPING_KINDS
from collexport.report import State
from dashboards import panels, queries
from dashboards.advice import BY_CAUSE, BY_KIND

UID = "collexport"
# The thresholds are the default of MIN_LOST_FRACTION, and a loss that is worth a restart.
LOSS_COLOURS = ((0.05, "orange"), (0.25, "red"))
STATE_COLOURS: dict[State, str] = {
    "starting": "blue",
    "healthy": "green",
    "degraded": "orange",
    "hung": "red",
    "failed": "red",
    "stopped": "blue",
    "finished": "blue",
    "unknown": panels.GREY,
}

_ADVICE = BY_CAUSE | BY_KIND
_RANK = "rank {{rank}} ({{node}})"
_TRAFFIC = "{{operation}} on {{group}}"
_CHOSEN = f"Drawn are the top {queries.TOP} of the time range and up to {queries.CULPRITS} culprits."

_Panels = list[Builder[model.Panel]]


def _verdict() -> _Panels:
    headlines = [
        panels.rewording(f"(.*): {key}", f"$1: {advice.why}", "red" if key in STOPPING_KINDS else "orange")
        for key, advice in _ADVICE.items()
    ]
    return [
        panels.words(
            "Verdict on $job",
            "Without data, the job has gone or its hub is not scraped.",
            queries.STATE,
            "state",
            missing="no data",
        )
        .mappings(panels.colours({str(state): colour for state, colour in STATE_COLOURS.items()}))
        .span(5),
        panels.share(
            "Time lost",
            "What the job loses to late ranks, or to its costliest finding if that is more.",
            queries.LOST,
            *LOSS_COLOURS,
        ).span(4),
        panels.words(
            "Who and why",
            "The worst two culprits. The table below has the others, and what to do.",
            queries.HEADLINES,
            "headline",
            missing="nobody is named",
        )
        .mappings(headlines)
        .span(15),
        _findings(),
        panels.bars(
            "Findings over time",
            "The worst of the time range. They stay here when the job has gone.",
            queries.FINDINGS_OVER_TIME,
            "{{headline}}",
        )
        .no_value("no finding in this time range")
        .span(24)
        .height(5),
    ]


def _findings() -> Builder[model.Panel]:
    columns = {
        "training_job": "Job",
        "rank": "Rank",
        "node": "Node",
        "kind": "Finding",
        "cause": "Cause",
        "Value": "Costs",
        "ranks": "Ranks named",
        "why": "What to do",
        "public_url": "Page",
        "instance": "Hub",
    }
    this_job = "var-job=${__value.raw:percentencode}&var-hub=${__data.fields.Hub:percentencode}"
    show_job = f"/d/{UID}?{this_job}&${{datasource:queryparam}}&${{__url_time_range}}"
    its_page = "${__value.raw}/?job=${__data.fields.Job:percentencode}"
    looks: dict[str, dict[str, object]] = {
        "Job": {"links": [{"title": "Show this job", "url": show_job}]},
        "Rank": {"custom.width": 70},
        "Finding": {"custom.width": 130},
        "Cause": {"custom.width": 130},
        "Costs": {"custom.width": 80, "unit": "percentunit", "decimals": 0},
        "Ranks named": {"custom.width": 120},
        "What to do": {
            "custom.minWidth": 500,
            "mappings": panels.texts({key: advice.remedy for key, advice in _ADVICE.items()}),
        },
        "Page": {
            "links": [
                {"title": "Evidence and stacks", "url": its_page, "targetBlank": True},
                {"title": "Runbooks", "url": "${__value.raw}/runbooks", "targetBlank": True},
            ]
        },
    }
    listing = panels.listing(
        "What to do, in all jobs",
        f"The findings that stand, with at most {queries.CULPRITS} ranks of each. A click on a job "
        "shows it here; one on its page leads to the evidence and to the runbooks.",
        queries.ALL_FINDINGS,
        columns,
    ).no_value("none")
    for column, look in looks.items():
        listing.override_by_name(column, panels.properties(look))
    return (
        listing.sort_by([options.TableSortByFieldState().display_name("Costs").desc(True)]).span(24).height(6)
    )


def _steps() -> _Panels:
    return [
        panels.graph(
            "Step time",
            "The mean, with evaluations and checkpoints. A gap is a time in which no step ended.",
            "s",
            {"step time": queries.STEP_SECONDS},
        ).span(12),
        panels.stack(
            "Where the time goes",
            "The shares of the steps' time, averaged over the ranks. Waiting is for other ranks to arrive.",
            {"{{activity}}": queries.SHARES},
        )
        .max(1)
        .span(12),
    ]


def _lost_time() -> _Panels:
    return [
        panels.ranking(
            "Lost time by rank",
            f"The share of time for which all others waited for this rank, jitter included. {_CHOSEN}",
            "percentunit",
            {_RANK: queries.DELAY_BY_RANK, "all ranks together": queries.DELAY_OF_ALL},
        ).span(15),
        panels.stack(
            "Lost time by cause",
            "A cause other than gc counts as unknown until its finding stands.",
            {"{{cause}}": queries.DELAY_BY_CAUSE},
        )
        .span(9)
        .height(9),
    ]


def _garbage_collection() -> _Panels:
    return [
        panels.ranking(
            "GC pauses by rank and generation",
            f"The share of time spent collecting. It is free while the rank would wait anyway. {_CHOSEN}",
            "percentunit",
            {_RANK + ", gen {{generation}}": queries.PAUSES, "median rank": queries.PAUSES_OF_MEDIAN_RANK},
        ).span(12),
        panels.ranking(
            "Length of a full collection",
            f"It grows with the number of objects that the rank keeps. {_CHOSEN}",
            "s",
            {_RANK: queries.FULL_PAUSE_LENGTH},
        )
        .no_value("no full collection in this time range")
        .span(12),
    ]


def _collectives() -> _Panels:
    of_calls = f"Of each rank's calls, waiting included, for the {queries.TOP} kinds that took most time."
    return [
        panels.graph("Median latency by group", of_calls, "s", {_TRAFFIC: queries.latency(0.5)}).span(12),
        panels.graph("99th percentile by group", of_calls, "s", {_TRAFFIC: queries.latency(0.99)}).span(12),
        panels.graph(
            "Throughput by group",
            f"The payload of all ranks, for the {queries.TOP} kinds of call with the most.",
            "Bps",
            {_TRAFFIC: queries.THROUGHPUT},
        ).span(12),
        panels.graph(
            "Transfer time by group",
            "Seconds in each second, without the wait for the last rank. Groups with one name add up.",
            "none",
            {_TRAFFIC: queries.TRANSFER_TIME},
        ).span(12),
    ]


def _own_health() -> _Panels:
    ranks = {
        "in the job": queries.WORLD_SIZE,
        "reporting": queries.RANKS_REPORTING,
        "making new calls": queries.RANKS_MOVING,
    }
    drops = {"events": queries.EVENTS_DROPPED, "spans": queries.SPANS_DROPPED}
    graphs = [
        panels.graph("Ranks", "Where the lines part, ranks are stuck or unheard.", "none", ranks).decimals(0),
        panels.graph("Silence", "Since the hub last heard any rank.", "s", {"silence": queries.SILENCE}),
        panels.graph("Dropped", "While events are dropped, a culprit can go unseen.", "cps", drops),
        panels.graph(
            "Scrape time", "A gap is a scrape that failed.", "s", {"{{instance}}": queries.SCRAPE_SECONDS}
        ),
    ]
    return [graph.span(6).height(6) for graph in graphs]


def _choice(name: str, label: str, query: str) -> parts.QueryVariable:
    return (
        parts.QueryVariable(name)
        .label(label)
        .datasource(panels.SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def dashboard() -> model.Dashboard:
    board = (
        parts.Dashboard("collexport")
        .uid(UID)
        .description("Why a PyTorch job is slow or stuck, what that costs and what to do.")
        .tags(["collexport", "pytorch"])
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(parts.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_choice("job", "Job", queries.JOBS))
        .with_variable(
            _choice("hub", "Hub", queries.HUBS)
            .description("Tells apart jobs that have the same name.")
            .include_all(True)
            .all_value(".*")
            .current(model.VariableOption(text="All", value="$__all"))
        )
    )
    for panel in _verdict():
        board.with_panel(panel)
    rows = {
        "Steps": _steps(),
        "Lost time": _lost_time(),
        "Garbage collection": _garbage_collection(),
        "Collectives": _collectives(),
        "The monitor's own health": _own_health(),
    }
    for title, members in rows.items():
        board.with_row(parts.Row(title))
        for panel in members:
            board.with_panel(panel)
    return _completed(board.build())


def _completed(board: model.Dashboard) -> model.Dashboard:
    """Number the panels, which the SDK does not do, and clear the fields that Grafana's schema lacks."""
    for number, panel in enumerate(board.panels or (), 1):
        panel.id_val = number
        if isinstance(panel, model.Panel) and isinstance(panel.options, table.Options):
            panel.options.footer = None
    for variable in board.templating.list_val or ():
        variable.auto = variable.auto_count = variable.auto_min = None
    return board
