"""`analyze --html`."""

import json
import pickle
from dataclasses import replace

import pytest

from collexport.export.page.document import saved_page
from tests.analysing import command, refusal
from tests.harness import ROOT
from tests.hub.feeding import leaving
from tests.importers.test_dumps import STUCK, dump_of
from tests.page.simulated_hub import NASTY, NASTY_AS_TEXT, training, with_nasty_names
from tests.recording.recorded import record
from tests.simulation.faults import collects, during, sleeps
from tests.simulation.probes import job_info
from tests.simulation.tables import as_text, rows_of
from tests.simulation.watching import Watched

HOT = "rect:is(.l3, .l4, .l5, .l6)"

pytestmark = pytest.mark.parallel


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "events.csv").write_text(as_text(rows_of(training(sleeps(0.05, 1), seconds=20))))
    return path


@pytest.fixture
def saved(tmp_path, browse):
    """The exit code, the report and the page. The first two must be as they are without the page."""

    def saved(source):
        code, out, errors = command("analyze", source, "--json", "--html", tmp_path / "report.html")
        plain_code, plain, _ = command("analyze", source, "--json")
        assert (code, json.loads(out)["summary"], errors) == (plain_code, json.loads(plain)["summary"], [])
        page = browse((tmp_path / "report.html").as_uri())
        assert page.locator("script, img, a, .warning:visible").count() == 0
        assert page.locator("h1").is_visible()
        return code, json.loads(out), page

    return saved


@pytest.mark.job
def test_a_recording_is_drawn_from_its_beginning_and_its_names_stay_text(tmp_path, saved):
    program = training(during(lambda seconds: seconds < 110, collects(seconds=2, every=2)), 1100, 5)
    leave = leaving("finished", 1100)
    job, _ = record(
        tmp_path / "runs", program, info=job_info(name=NASTY), alter=lambda b: leave(with_nasty_names(b))
    )
    code, report, page = saved(job.recorder.path)
    assert (code, report["state"], report["findings"][0]["cleared"]) == (1, "finished", True)
    assert page.locator(f"#heat .row:has({HOT}) b").all_text_contents() == ["rank 2"]
    ends = page.locator(f"#heat {HOT}").evaluate_all(
        "all => all.map(r => parseFloat(r.getAttribute('x')) + parseFloat(r.getAttribute('width')))"
    )
    assert max(ends) == pytest.approx(10, abs=2)
    assert page.locator("#collective .culprit rect.pause").count() == 1
    assert "over by" in page.locator(".finding").text_content()
    for place in (".subject b", "h1", "#collective header", ".story"):
        assert NASTY_AS_TEXT in page.locator(place).text_content()


@pytest.mark.job
def test_a_recording_whose_beginning_is_gone_draws_the_rest(tmp_path, saved):
    job, _ = record(tmp_path / "runs", training(collects(), 160), cap_bytes=100_000)
    _, report, page = saved(job.recorder.path)
    assert report["notes"][0].startswith("Only the newest events and those around the findings were kept")
    assert report["notes"][0] in page.locator(".notes").text_content()
    assert page.locator(f"#heat .row:has({HOT}) b").all_text_contents() == ["rank 2"]


@pytest.mark.job
def test_an_event_table(table, saved):
    code, report, page = saved(table)
    assert (code, page.locator("h1").text_content()) == (1, report["summary"])
    assert page.locator(f"#heat .row:has({HOT}) b").all_text_contents() == ["rank 1"]
    share = float(page.locator("#heat .culprit .sum").text_content()[:-1]) / 100
    assert share == pytest.approx(report["lost_fraction"], abs=0.02)
    assert page.locator("#collective .culprit b").text_content() == "rank 1"


@pytest.mark.job
def test_a_recording_from_before_steps_were_counted_has_them_from_its_calls(saved):
    _, report, page = saved(ROOT / "tests" / "recording" / "format-1")
    assert page.locator("#steps header p").text_content().startswith(f"{report['steps']['count']} so far")
    assert "unknown" in page.locator("#split").text_content()
    assert page.locator(".scale span").first.text_content() == "500 ms"  # for its slow first half


@pytest.mark.job
def test_flight_recorder_dumps_have_a_verdict_and_no_heat_map(tmp_path, saved):
    for rank, calls in enumerate(STUCK):
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump_of(rank, calls)))
    code, report, page = saved(tmp_path / "trace_")
    assert (code, page.locator("h1").text_content()) == (1, report["summary"])
    assert page.locator(".squares .awaited").all_text_contents() == ["3"]
    assert "no times to draw" in page.locator("#heat").text_content()
    assert (report["steps"], page.locator("#steps, #traffic, .place:visible").count()) == (None, 0)


@pytest.mark.job
def test_a_rank_that_is_absent_from_a_table_is_not_known(tmp_path, saved):
    rows = [row for row in rows_of(training(sleeps(0.05, 1), seconds=20)) if row[0] != "2"]
    (table := tmp_path / "events.csv").write_text(as_text(rows))
    row = saved(table)[2].locator("#heat .row", has_text="rank 2")
    assert (row.locator("rect").count(), row.locator(".sum").text_content()) == (0, "?")
    assert row.locator("svg").get_attribute("aria-label") == "rank 2: not known"


@pytest.mark.job
def test_all_that_a_report_has_can_be_unfolded(tmp_path, browse):
    report = Watched(training(collects(), 15)).last
    evidence = {
        "details": [*(f"line {n}." for n in range(40)), "stack of rank 0:", "  frame 0.", "and 8 more"],
        "stacks": [{"ranks": [0], "thread": f"t{n}", "frames": [f"frame {n}."]} for n in range(12)],
        "places": [{"ranks": [rank], "call_site": f"place {rank}."} for rank in range(100)],
    }
    findings = [replace(report.findings[0], id=str(n), summary=f"finding {n}.") for n in range(22)]
    findings[0] = replace(findings[0], evidence=evidence)
    (path := tmp_path / "report.html").write_text(saved_page(replace(report, findings=tuple(findings)), None))
    page, lasts = browse(path.as_uri()), ["line 39.", "frame 11.", "place 99.", "finding 21."]
    assert [page.get_by_text(text).is_visible() for text in lasts] == [False] * 4
    for words in ("and 16 more lines", "and 4 more stacks", "rank 0, thread t11", "and 2 more findings"):
        page.get_by_text(words).click()
    page.get_by_text("All figures").first.click()
    page.get_by_text("100 entries").click()
    assert [page.get_by_text(text).is_visible() for text in lasts] == [True] * 4


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (".", "it is a folder"),
        ("absent/report.html", "there is no folder"),
        ("/dev/full", "No space left"),
    ],
)
def test_a_page_that_cannot_be_written(table, tmp_path, target, cause):
    before = table.read_text()
    line = refusal(table, "--html", tmp_path / target)
    assert "cannot write" in line
    assert cause in line
    assert table.read_text() == before


def test_an_unreadable_input_leaves_an_earlier_page_alone(tmp_path):
    (page := tmp_path / "report.html").write_text("earlier")
    refusal(tmp_path / "absent.csv", "--html", page)
    assert page.read_text() == "earlier"
