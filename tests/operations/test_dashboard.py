import itertools
import json
import random
import re
import subprocess
import sys
import time

import pytest

from collexport.export.metrics import METRICS
from dashboards import queries
from tests.harness import ROOT
from tests.operations.monitoring import DASHBOARD, Prometheus, panels

# JSON has the values of TypeScript's enums, and not their members.
PRELUDE = """
import type { Dashboard } from "@grafana/schema";
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
"""
# The dashboard's schema leaves a panel's options open. Each kind of panel has one of its own for them.
PLUGINS = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries", "state-timeline": "StateTimeline"}


def as_typescript(dashboard):
    lines = [PRELUDE, f"const dashboard: Json<Dashboard> = {json.dumps(dashboard, indent=1)};"]
    for number, panel in enumerate(panel for panel in dashboard["panels"] if panel["type"] != "row"):
        plugin = PLUGINS[panel["type"]]
        path = (
            f"@grafana/schema/dist/esm/raw/composable/{plugin.lower()}/panelcfg/x/{plugin}PanelCfg_types.gen"
        )
        parts = {"Options": panel["options"], "FieldConfig": panel["fieldConfig"]["defaults"].get("custom")}
        lines += [
            f'const {name}{number}: Json<import("{path}").{name}> = {json.dumps(value)};'
            for name, value in parts.items()
            if value is not None
        ]
    return "\n".join(lines)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_committed_files_are_current():
    from dashboards.files import generated

    assert {path: (ROOT / path).read_text() for path in generated()} == generated(), "run `make dashboards`"


def test_the_dashboard_passes_grafanas_schema(node):
    assert node("dashboard.ts", as_typescript(json.loads(DASHBOARD.read_text()))) == ""


def test_grafanas_schema_notices_mistakes(node):
    dashboard = json.loads(DASHBOARD.read_text())
    dashboard["templating"]["list"][0]["type"] = "dropdown"
    dashboard["panels"][0]["options"]["colorMode"] = "loud"
    dashboard["panels"][1]["gridPosition"] = {}
    dashboard["panels"][-1]["fieldConfig"]["defaults"]["custom"]["fillOpaqueness"] = 1
    errors = node("dashboard.ts", as_typescript(dashboard))
    assert [
        word for word in ("dropdown", "loud", "gridPosition", "fillOpaqueness") if word not in errors
    ] == []


def test_panels_have_ids_and_places_of_their_own():
    members = json.loads(DASHBOARD.read_text())["panels"]
    assert len({panel["id"] for panel in members}) == len(members)
    places = [panel["gridPos"] for panel in members]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


RANKS, STEP_SECONDS, STEPS = 1000, 180, 20
CULPRIT = 737


def finding(kind, cause, cost, rank="", node=""):
    labels = {"kind": kind, "cause": cause, "rank": rank, "node": node}
    return [("finding", labels, [1]), ("finding_lost_ratio", labels, [cost])]


def an_hour_of_a_large_job():
    """For each series, its name, its labels and its values at the last steps.

    Some ranks are noisy in each step. The culprit is slow only in the last, far from the hour's top.
    """
    chance = random.Random(0)

    def counter(last=0.0):
        rises = [chance.choice([0.01] * 20 + [chance.uniform(2, 9)]) for _ in range(STEPS)]
        return list(itertools.accumulate([0.01] * STEPS + [last] if last else [*rises, 0]))

    yield "job_state", {"state": "degraded"}, [1]
    for rank in range(RANKS):
        place, last = {"rank": rank, "node": f"node-{rank // 8}"}, 3.0 * (rank == CULPRIT)
        yield "rank_info", place | {"capture": "python"}, [1] * (STEPS + 1)
        yield "collectives_total", {"rank": rank}, range(STEPS + 1)
        yield "events_dropped_total", {"rank": rank}, [0] * (STEPS + 1)
        yield "caused_delay_seconds_total", {"rank": rank, "cause": "gc"}, counter(last)
        for generation in (0, 2):
            yield "gc_pause_seconds_total", {"rank": rank, "generation": generation}, counter(last)
        yield "gc_collections_total", {"rank": rank, "generation": 2}, range(STEPS + 1)
        # A whole stage of the pipeline is slow too, but costs less.
        if rank == CULPRIT or rank < 250:
            yield from finding("straggler", "gc" if last else "compute", 0.3 if last else 0.1, **place)
    for operation, group in itertools.product(["ALLREDUCE", "ALLGATHER", "SEND"], range(32)):
        traffic = {"operation": operation, "group": f"group-{group}"}
        yield "collective_bytes_total", traffic, counter()
        yield "collective_duration_seconds_sum", traffic, counter()
        for bound in ("0.1", "+Inf"):
            yield "collective_duration_seconds_bucket", traffic | {"le": bound}, range(STEPS + 1)


@pytest.fixture
def holding(serve, program, tmp_path):
    """Starts a Prometheus that has each hub's series. Returns it, and the hour that they are of."""

    def holding(**by_hub):
        end = int(time.time()) - 3600
        with open(tmp_path / "samples", "w") as file:
            for hub, name, labels, values in ((key, *each) for key in by_hub for each in by_hub[key]):
                declared = METRICS["collexport_" + re.sub("_(sum|count|bucket)$", "", name)][1]
                assert labels.keys() - {"le"} == set(declared)
                pairs = "".join(f',{label}="{value}"' for label, value in labels.items())
                series = f'collexport_{name}{{training_job="llama",instance="{hub}"{pairs}}}'
                for step, value in enumerate(values, 1 - len(values)):
                    print(series, value, end + step * STEP_SECONDS, file=file)
            print("# EOF", file=file)
        backfill = [
            program("promtool", "apt install prometheus"),
            "tsdb",
            "create-blocks-from",
            "openmetrics",
        ]
        subprocess.run([*backfill, tmp_path / "samples", tmp_path / "data"], check=True)
        hour = {"start": end - STEPS * STEP_SECONDS, "end": end, "step": STEP_SECONDS}
        return Prometheus(serve, program, tmp_path), hour

    return holding


def values_of(query, prometheus, hub, hour):
    query = query.replace("$job", "llama").replace("$hub", hub).replace("$__rate_interval", "10m")
    result = prometheus.ask("query", query=query, time=hour["end"])["result"]
    return [float(each["value"][1]) for each in result]


@pytest.mark.job
def test_with_a_thousand_ranks_each_panel_has_few_lines_and_the_culprit_is_one(holding):
    prometheus, hour = holding(hub=an_hour_of_a_large_job())
    plain = f"topk({queries.TOP}, rate(collexport_caused_delay_seconds_total[6m]))"
    assert len(prometheus.ask("query_range", query=plain, **hour)["result"]) > 50

    shown = prometheus.dashboard("llama", **hour)
    lines = {title: sum(map(len, results)) for title, results in shown.items()}
    assert max(lines.values()) <= queries.TOP + queries.CULPRITS + 1, lines
    by_rank = [
        panel["title"] for panel in panels() if re.search('{{rank}}|headline|Rank"', json.dumps(panel))
    ]
    for title in by_rank:
        assert (str(CULPRIT), "node-92") in [
            (series["rank"], series["node"]) for series in shown[title][0]
        ], title
    assert len(by_rank) == 6
    assert shown["Who and why"][0][0]["headline"] == "rank 737 (node-92): gc"
    assert {(row["why"], row["ranks"]) for row in shown["What to do, in all jobs"][0]} == {
        ("gc", "1"),
        ("compute", "250"),
    }


@pytest.mark.job
def test_a_hang_comes_first_and_jobs_with_one_name_do_not_share_their_culprits(holding):
    def rank_2_on(node):
        return [
            ("rank_info", {"rank": 2, "node": node, "capture": "python"}, [1, 1, 1]),
            ("caused_delay_seconds_total", {"rank": 2, "cause": "unknown"}, [1, 2, 3]),
        ]

    hung = finding("hang", "blocked", 0.1, 2, "a:b") + finding("rotating", "gc", 0.4)
    prometheus, hour = holding(one=hung + rank_2_on("a:b"), other=rank_2_on("c"))
    shown = prometheus.dashboard("llama", **hour)
    headlines = [series["headline"] for series in shown["Who and why"][0]]
    assert headlines == ["rank 2 (a:b): hang", "no single rank: gc"]
    assert {(row["why"], row.get("rank")) for row in shown["What to do, in all jobs"][0]} == {
        ("hang", "2"),
        ("gc", None),
    }
    assert {series["node"] for series in shown["Lost time by rank"][0]} == {"a:b", "c"}
    assert prometheus.dashboard("llama", **hour, hub="other")["Who and why"] == [[]]


@pytest.mark.job
def test_a_bottleneck_and_a_slowdown_name_no_rank_and_the_steps_are_drawn(holding):
    steps = [
        ("step_duration_seconds_sum", {}, [0, 180, 360]),
        ("step_duration_seconds_count", {}, [0, 360, 720]),
        ("time_seconds_total", {"activity": "compute"}, [0, 120, 240]),
        ("time_seconds_total", {"activity": "data_loading"}, [0, 40, 80]),
    ]
    found = finding("bottleneck", "data_loading", 0.25) + finding("slowdown", "compute", 0.2)
    prometheus, hour = holding(hub=steps + found)
    shown = prometheus.dashboard("llama", **hour)
    headlines = [series["headline"] for series in shown["Who and why"][0]]
    assert headlines == ["all ranks: data_loading", "no single rank: slowdown"]
    rows = {(row["why"], row.get("rank")) for row in shown["What to do, in all jobs"][0]}
    assert rows == {("data_loading", None), ("slowdown", None)}
    assert values_of(queries.STEP_SECONDS, prometheus, "hub", hour) == pytest.approx([0.5])
    assert values_of(queries.SHARES, prometheus, "hub", hour) == pytest.approx([0.75, 0.25])


@pytest.mark.job
def test_a_job_with_shared_series_has_its_size_its_median_and_its_public_page(holding):
    def pauses(rank, step):
        node = {"node": "" if rank == "other" else "a", "capture": ""}
        return [
            ("rank_info", {"rank": rank, **node}, [1, 1, 1]),
            ("collectives_total", {"rank": rank}, [1, 2, 3]),
            ("gc_pause_seconds_total", {"rank": rank, "generation": 2}, [0, step, 2 * step]),
        ]

    size = [("world_size", {}, [4096]), ("ranks_reporting", {}, [4095])]
    public = [("job_info", {"public_url": "https://monitor.example"}, [1])]
    hang = finding("hang", "unknown", 0.5, 7)
    prometheus, hour = holding(large=size + public + hang + pauses(1, 0) + pauses("other", 9000), plain=hang)

    (ranks,) = [panel for panel in panels() if panel["title"] == "Ranks"]
    counts = [values_of(target["expr"], prometheus, "large", hour) for target in ranks["targets"]]
    assert counts == [[4096], [4095], []]
    assert values_of(queries.PAUSES_OF_MEDIAN_RANK, prometheus, "large", hour) == [0]
    shown = prometheus.dashboard("llama", **hour)
    assert {series["headline"] for series in shown["Who and why"][0]} == {"rank 7: hang"}
    pages = sorted(row["public_url"] for row in shown["What to do, in all jobs"][0])
    assert pages == ["http://plain", "https://monitor.example"]
