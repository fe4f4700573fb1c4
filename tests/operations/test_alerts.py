import itertools
import json
import re
import subprocess
from typing import get_args

import pytest
import yaml
from fastapi.testclient import TestClient

from collexport.export.metrics import METRICS
from collexport.export.notices import STOPPING_KINDS, STUCK_STATES
from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from collexport.report import Cause, Kind
from dashboards.advice import BY_CAUSE, BY_KIND, KINDS_WITH_CAUSE
from dashboards.alerts import MAX_ALERTS_PER_FINDING
from tests.harness import ROOT
from tests.operations.monitoring import RULES

ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
CASES = ROOT / "dashboards" / "alerts.test.yml"


@pytest.fixture
def promtool(program):
    return program("promtool", "apt install prometheus")


def test_the_rules_pass_their_promtool_tests(promtool):
    subprocess.run([promtool, "test", "rules", CASES], check=True)


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_has_a_severity_a_runbook_and_tests_both_ways(name):
    rule = ALERTS[name]
    assert rule["labels"]["severity"] in ("info", "warning", "critical")
    assert rule["keep_firing_for"]
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == name.lower()
    assert f"\n## {name}\n" in (ROOT / page).read_text()
    assert rule["annotations"]["runbook_url"].endswith(f"/runbooks#{anchor}")
    hub = TestClient(app.application(app.for_readers(Jobs(shared=True), "a token")))
    assert f'<h2 id="{anchor}">{name}</h2>' in hub.get("/runbooks").text
    assert set(re.findall(r"collexport_\w+", json.dumps(rule))) <= METRICS.keys()
    checks = [
        check
        for case in yaml.safe_load(CASES.read_text())["tests"]
        for check in case.get("alert_rule_test", ())
    ]
    assert {bool(check["exp_alerts"]) for check in checks if check["alertname"] == name} == {True, False}


def test_the_runbook_that_the_first_release_links_to_is_still_there():
    assert "\n### CollexportGcStraggler\n" in (ROOT / "docs" / "findings.md").read_text()


def test_the_manual_sends_no_credentials_to_targets_that_any_user_can_add():
    (config,) = re.findall(
        r"```yaml\n(rule_files.*?)```", (ROOT / "docs" / "cluster.md").read_text(), re.DOTALL
    )
    (own_hubs,) = [each for each in yaml.safe_load(config)["scrape_configs"] if "file_sd_configs" in each]
    assert own_hubs.keys() == {"job_name", "scrape_interval", "file_sd_configs"}


def test_every_kind_and_cause_has_advice():
    assert BY_CAUSE.keys() == set(get_args(Cause))
    assert {*BY_KIND, *KINDS_WITH_CAUSE} >= set(get_args(Kind))


def test_no_finding_is_silent_or_pages_twice_or_is_a_storm(promtool, tmp_path):
    def case(kind, cause, ranks, state="degraded"):
        labels = [
            f'kind="{kind}", cause="{cause}", rank="{rank}", node="{rank}"' for rank in range(ranks) or [""]
        ]
        names = ["collexport_finding", "collexport_finding_lost_ratio"]
        alerts = ranks if 0 < ranks <= MAX_ALERTS_PER_FINDING else 1
        return {
            "name": f"{kind} by {cause} on {ranks} ranks, {state}",
            "interval": "1m",
            "input_series": [
                {"series": f'collexport_job_state{{state="{state}"}}', "values": "1"},
                {"series": "collexport_lost_ratio", "values": "1"},
                *({"series": f"{name}{{{each}}}", "values": "1"} for name in names for each in labels),
            ],
            "promql_expr_test": [
                {
                    "expr": "count(ALERTS)",
                    "eval_time": "0m",
                    "exp_samples": [{"labels": "{}", "value": alerts}],
                }
            ],
        }

    cases = [case(kind, cause, 0) for kind, cause in itertools.product(get_args(Kind), get_args(Cause))]
    sizes = (MAX_ALERTS_PER_FINDING, MAX_ALERTS_PER_FINDING + 1)
    with_ranks = [kind for kind in get_args(Kind) if kind not in ("rotating", "bottleneck", "slowdown")]
    cases += [case(kind, "unknown", size) for kind in with_ranks for size in sizes]
    cases += [case("straggler", "gc", 1000)]
    cases += [
        case(kind, "unknown", size, state)
        for kind in STOPPING_KINDS
        for size in (0, *sizes)
        for state in STUCK_STATES
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    subprocess.run([promtool, "test", "rules", tmp_path / "cases.yml"], check=True)
