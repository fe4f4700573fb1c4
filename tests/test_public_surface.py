"""Pins the names that users may rely on, and checks the docs against them.

A documented name changes only where users gain, with its upgrade step in CHANGELOG.md.
"""

import argparse
import dataclasses
import inspect
import re
import subprocess
import sys
from typing import get_args

import pytest

import collexport
from collexport import report
from collexport.cli.main import build_parser
from collexport.export.metrics import METRICS
from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.settings import Settings
from tests.analysing import command
from tests.harness import ROOT

SIGNATURES = {
    "enable": "(**settings)",
    "disable": "()",
    "status": "()",
    "step": "()",
    "on_finding": "(fn)",
    "expect_wait": "()",
    "planned_gc": "(every=50, *, manual=False)",
    "PlannedGc.step": "(self)",
    "PlannedGc.close": "(self)",
    "name_group": "(group, name)",
    "same_node": "(group=None, source_rank=0)",
    "hooks.register_process_group_hook": "(hook)",
    "hooks.register_collective_start_hook": "(hook)",
    "hooks.register_collective_end_hook": "(hook)",
    "hooks.Handle.remove": "(self)",
    "Report.to_dict": "(self)",
    "Report.scalars": "(self)",
}
RECORDS = {
    "Report": "schema_version job run_id attempt generated_at state summary world_size ranks_reporting "
    "scheduler_job_id user window_seconds lost_fraction findings ranks notes steps traffic",
    "Finding": """id since kind ranks nodes cause lost_seconds lost_fraction where summary remedy evidence
        cleared""",
    "RankInfo": "rank node host pid collectives dropped capture timing",
    "hooks.CollectiveStatus": "pg_name backend sequence_number operation timestamp duration drop_count "
    "gc_counts error fingerprint",
    "hooks.Fingerprint": "operation dtypes shapes device_type reduce_op root gc_counts "
    "timestamp thread call_site",
}
VALUES = {
    "State": "starting healthy degraded hung failed stopped finished unknown",
    "Kind": "straggler rotating slow_transfer bottleneck slowdown hang mismatch rank_lost network_config",
    "Cause": "gc data_loading checkpoint compiling cpu_starved gil_contention blocked compute hardware "
    "unknown",
}
SETTINGS = """listen hub token job node window_seconds min_lost_fraction hang_after_seconds linger_seconds
    queue_size capture timing disabled recording_dir recording_megabytes read_token webhook file_sd_dir
    public_url accept cpu_budget"""
DEFAULTS = {
    "hang_after_seconds": 60,
    "listen": "127.0.0.1:10074",
    "window_seconds": 60,
    "min_lost_fraction": 0.05,
    "linger_seconds": 120,
}
COMMANDS = {
    "demo": "scenario --list --fix",
    "status": "url --job --json --fail-on --list --watch",
    "analyze": "path --job --json --fail-on --html --trace --step",
    "compare": "before after --json",
    "serve": "--listen --ray --shards",
    "nodes": "folders --json --exclude",
    "run": "words --stop-on",
    "build": "--environment",
    "doctor": "--json --export --backend --group --timeout --fail-on",
}
SCENARIOS = (
    "gc rotating loader upload gil threads compile checkpoint compute uneven link bottleneck epochs slowdown "
    "hang mismatch healthy"
)
ROUTES = {
    "/status": "job",
    "/trace": "job step",
    "/jobs": "",
    "/metrics": "",
    "/healthz": "",
    "/runbooks": "",
}
LABELS = {
    "job_state": "state",
    "lost_ratio": "",
    "silence_seconds": "",
    "world_size": "",
    "ranks_reporting": "",
    "job_info": "public_url",
    "finding": "kind rank node cause",
    "finding_lost_ratio": "kind rank node cause",
    "caused_delay_seconds_total": "rank cause",
    "collectives_total": "rank",
    "events_dropped_total": "rank",
    "wait_seconds_total": "rank",
    "gc_collections_total": "rank generation",
    "gc_pause_seconds_total": "rank generation",
    "collective_duration_seconds": "operation group",
    "collective_bytes_total": "operation group",
    "transfer_seconds_total": "operation group",
    "steps_total": "",
    "step_duration_seconds": "",
    "time_seconds_total": "activity",
    "rank_info": "rank node capture",
    "cpu_seconds_total": "part",
    "probe_errors_total": "",
    "spans_sent_total": "",
    "spans_dropped_total": "",
    "webhook_posts_dropped_total": "",
}


def public(dotted):
    thing = collexport
    for name in dotted.split("."):
        thing = getattr(thing, name)
    return thing


def field_names(record):
    return {field.name for field in dataclasses.fields(record)}


def commands():
    (subparsers,) = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return {
        name: {
            flag: action for action in parser._actions[1:] for flag in action.option_strings or [action.dest]
        }
        for name, parser in subparsers.choices.items()
    }


def test_python_names_and_signatures():
    assert set(collexport.__all__) == {name.partition(".")[0] for name in [*SIGNATURES, *RECORDS]}
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(public(name)).parameters.values()
        assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == expected


def test_record_fields_and_their_values():
    for name, fields in RECORDS.items():
        assert field_names(public(name)) == set(fields.split())
        assert public(name).__dataclass_params__.frozen
    for name, values in VALUES.items():
        assert set(get_args(getattr(report, name))) == set(values.split())


def test_settings():
    assert field_names(Settings) == set(SETTINGS.split())
    assert DEFAULTS.items() <= vars(Settings()).items()


def test_commands_and_flags():
    assert {name: set(flags) for name, flags in commands().items()} == {
        n: set(f.split()) for n, f in COMMANDS.items()
    }
    assert set(commands()["demo"]["scenario"].choices) == set(SCENARIOS.split())


def test_routes():
    paths = app.application(app.for_readers(Jobs(shared=False))).openapi()["paths"]
    assert {
        path: " ".join(p["name"] for p in item["get"].get("parameters", ())) for path, item in paths.items()
    } == ROUTES


def test_metric_names_and_labels():
    declared = {
        name.removeprefix("collexport_"): " ".join(labels) for name, (_, labels, _) in METRICS.items()
    }
    assert declared == LABELS


def test_the_reference_has_all_of_it():
    reference = (ROOT / "docs" / "reference.md").read_text()
    words = set(re.findall(r"[\w/-]+", " ".join(re.findall(r"`([^`\n]+)`", reference))))
    expected = {*METRICS, *ROUTES, *COMMANDS, *SETTINGS.upper().split(), *SCENARIOS.split()}
    expected |= {name.rpartition(".")[2] for name in SIGNATURES}
    expected |= {word for names in [*RECORDS.values(), *VALUES.values()] for word in names.split()}
    expected |= {flag for flags in COMMANDS.values() for flag in flags.split() if flag.startswith("-")}
    assert expected - words == set()
    assert {word for word in words if word.startswith("collexport_")} == set(METRICS)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_uvicorn_whose_internals_the_hub_extends_has_an_upper_bound():
    assert re.search(r'"uvicorn>=[\d.]+,<[\d.]+"', (ROOT / "pyproject.toml").read_text())


def test_only_the_flag_for_it_imports_ray():
    modules = "collexport.cli.main, collexport.hub.api.app, collexport.hub.process.server"
    program = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--shards", "2"], "needs --ray"),
        (["--ray", "local", "--shards", "0"], "from 1 to"),
        (["--ray", "auto"], "collexport[ray]"),
    ],
)
def test_serve_says_what_is_wrong_with_its_flags_for_ray(monkeypatch, flags, remedy):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, (line,) = command("serve", "--listen", "127.0.0.1:0", *flags)
    assert (code, remedy in line) == (2, True)
