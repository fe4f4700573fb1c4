"""The hub's page in Chromium."""

import re
import threading
from dataclasses import replace
from datetime import datetime

import pytest
from playwright.sync_api import expect

from collexport.protocol.events import SECOND_NS
from tests.harness import PATIENCE_SECONDS, TRAIN, get
from tests.hub.feeding import leaving
from tests.page.simulated_hub import NASTY, NASTY_AS_TEXT, hangs, training, with_nasty_names, with_stacks
from tests.simulation import loops
from tests.simulation.faults import collects, during
from tests.simulation.ranks import BOOT_NS

pytestmark = pytest.mark.job

HOT = "rect:is(.l3, .l4, .l5, .l6)"


def facts(page):
    names, values = (page.locator(f".facts {part}").all_text_contents() for part in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def hot_rows(page):
    return page.locator(f"#heat .row:has({HOT}) .name b").all_text_contents()


def is_green(page):
    colour = page.locator("#verdict .pill").evaluate("pill => getComputedStyle(pill).backgroundColor")
    red, green, blue = map(int, re.findall(r"\d+", colour))
    return green > 1.3 * max(red, blue)


def test_a_job_that_turns_slow_is_seen_without_a_reload(hub, browse):
    page = browse(hub.url)
    expect(page.locator("main")).to_contain_text("No job reports to this hub")
    hub.add(training(during(lambda seconds: seconds > 20, collects())), "llama")
    hub.run(15)
    expect(page.locator("h1")).to_have_text("no rank holds this job up")
    assert is_green(page)
    assert hot_rows(page) == []
    assert page.locator(".culprit, .finding").count() == 0

    hub.run(25)
    expect(page).to_have_title("degraded · llama · collexport")
    (finding,) = hub.jobs.all[0].report.findings
    expect(page.locator("h1")).to_have_text(finding.summary)
    assert facts(page) == {
        "Rank": "2",
        "Node": "node-1",
        "Why": "garbage collection",
        "Time lost": f"{finding.lost_fraction:.0%}",
        "Where": "train.py:88 in log_step",
    }
    expect(page.locator("#verdict .remedy")).to_be_in_viewport(ratio=1)
    expect(page.locator("#verdict .remedy")).to_contain_text(finding.remedy)
    expect(page.locator(".finding")).to_contain_text(finding.evidence["details"][0])
    assert hot_rows(page) == ["rank 2"]
    assert float(page.locator(f"#heat {HOT}").first.get_attribute("x")[:-1]) == pytest.approx(50, abs=3)

    rows = page.locator("#collective .row")
    arrivals = [row.locator(".arrival").bounding_box()["x"] for row in rows.all()]
    pause = rows.nth(2).locator(".pause").bounding_box()
    assert page.locator("#collective rect.pause").count() == 1
    assert arrivals.pop(2) == pytest.approx(pause["x"] + pause["width"], abs=10)
    assert arrivals == pytest.approx([pause["x"]] * 3, abs=10)


def test_a_slowdown_shows_where_it_began_and_neither_start_up_nor_a_break_flattens_the_scale(hub, browse):
    slower = loops.all_spend("compute", lambda seconds: 0.08 * (seconds > 45))
    hub.add(loops.training(loops.starts_up(2), loops.evaluates(5, every=200), slower, seconds=80))
    hub.run(4)
    page = browse(hub.url, viewport={"width": 360, "height": 640})
    assert page.locator("#steps, #traffic").count() == 0
    hub.run(70)
    (job,) = hub.jobs.all
    (finding,), step = job.report.findings, job.report.findings[0].evidence["step"]
    expect(page.locator("h1")).to_have_text(finding.summary)
    assert (facts(page)["Why"], facts(page)["Since"]) == ("slowdown", f"step {step}")
    assert page.locator(".scale span").all_text_contents() == ["200 ms", "100 ms", "0"]
    expect(page.locator(".times text")).to_have_text(f"slower from step {step}")
    onset = float(page.locator(".onset").get_attribute("x1")[:-1])
    assert onset == pytest.approx(100 * 43 / 72, abs=2)
    columns = page.locator(".times g:not(:has(.cut)) rect").evaluate_all(
        "all => all.map(r => ['x', 'height'].map(name => parseFloat(r.getAttribute(name))))"
    )
    assert {round(height, -1) for x, height in columns if x < onset - 3} == {50}
    assert {round(height, -1) for x, height in columns if x > onset + 3} == {90}
    assert "with the far longer ones" in page.locator(".times g:has(.cut)").last.text_content()
    assert page.locator("#steps a").get_attribute("href") == f"trace?job={job.run_id}"
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_bottleneck_blames_no_rank_and_has_its_split_and_the_traffic(hub, browse):
    hub.add(loops.training(loops.all_spend("gc", 0.05), seconds=35), alter=with_nasty_names)
    hub.run(30)
    page = browse(hub.url)
    assert (facts(page)["Ranks"], facts(page)["Why"]) == ("all", "bottleneck, garbage collection")
    assert page.locator(".culprit, #collective").count() == 0
    expect(page.locator("#steps .figure")).to_be_in_viewport()
    expect(page.locator("#steps .figure")).to_contain_text(re.compile(r"^15\d ms a step"))
    expect(page.locator("#split span").nth(1)).to_have_text(re.compile(r"3\d% garbage collection"))
    widths = [page.locator(each).bounding_box()["width"] for each in (".split .gc", ".split")]
    assert widths[0] / widths[1] == pytest.approx(1 / 3, abs=0.02)
    expect(page.locator("#traffic td")).to_have_text(
        [NASTY_AS_TEXT, "ALLREDUCE", "8.19 kB", re.compile(" MB/s")]
    )


def test_a_hung_job_shows_the_stack_of_the_missing_rank(hub, browse):
    hub.add(training(hangs()), alter=with_stacks())
    hub.run(80)
    page = browse(hub.url)
    expect(page.locator("#verdict .pill")).to_have_text("hung")
    assert (facts(page)["Rank"], facts(page)["Where"]) == ("2", "train.py:60 in upload")
    assert page.locator(".stack li:visible").all_text_contents()[-2:] == [
        "train.py:101 in main",
        "train.py:60 in upload",
    ]
    assert page.locator("#heat .row:has(rect.awaited) b").all_text_contents() == ["rank 2"]
    assert page.locator(".squares .waiting").all_text_contents() == ["0", "1", "3"]
    assert page.locator("#collective").count() == 0


def test_a_stall_that_is_over_stays_on_the_page_with_its_stack(hub, browse):
    stall = during(lambda seconds: 15 < seconds < 16, lambda rank, step: rank.rank == 2 and rank.work(70))
    hub.add(training(stall, 200, 0.5), alter=with_stacks())
    hub.run(95)
    page = browse(hub.url)
    assert (hub.jobs.all[0].report.state, is_green(page)) == ("unknown", False)
    hub.run(85)
    page = browse(hub.url)
    assert (hub.jobs.all[0].report.findings, is_green(page)) == ((), True)
    assert list(facts(page)) == ["Ranks reporting", "Time lost"]
    expect(page.locator("#verdict .earlier")).to_contain_text("Earlier, rank 2 (node-1)")
    card = page.locator(".finding", has_text="over by").first
    expect(card.locator(".pill")).to_have_text("hang, over")
    expect(card.locator(".stack").first).to_contain_text("train.py:60 in upload")
    assert page.locator("#heat .states rect.hung").count() == 1
    assert {"healthy", "hung"} <= set(page.locator("#heat .legend span").all_text_contents())


def test_a_hung_job_that_falls_silent_keeps_its_finding_as_stale(hub, browse):
    hub.add(training(hangs()), "stuck", alter=with_stacks())
    hub.add(training(seconds=120, step_seconds=1), "other")
    hub.run(80)
    hub.lose_all_ranks()
    hub.run(20)
    page = browse(hub.url)
    expect(page.locator(".job").first).to_contain_text(re.compile("heard for 20 s; last seen, rank 2"))
    page.locator(".job").first.click()
    expect(page.locator("#verdict.stale")).to_contain_text("rank 2")
    expect(page.locator(".finding")).to_contain_text("train.py:60 in upload")


def test_neither_a_job_nor_the_list_turns_into_the_other_under_its_viewer(hub, browse):
    def later(batch):
        return leaving("finished", 15)(batch) if batch.until_ns > BOOT_NS + 10 * SECOND_NS else None

    hub.add(training(step_seconds=1), "first")
    hub.add(training(step_seconds=1), "second", alter=later)
    hub.run(5)
    page = browse(hub.url)
    hub.run(7)
    expect(page.get_by_text("All jobs")).to_be_visible()
    assert page.url == f"{hub.url}/?job=first"

    listing = browse(hub.url)
    hub.run(5)
    hub.lose_all_ranks()
    hub.run(400)
    expect(listing.locator(".job b")).to_have_text(["first"])


def test_the_list_keeps_the_focus_on_a_job_that_moves(hub, browse):
    hub.add(training(), "alpha")
    hub.add(training(during(lambda seconds: seconds > 10, collects())), "beta")
    hub.run(10)
    page = browse(hub.url)
    page.locator(".job", has_text="beta").focus()
    hub.run(20)
    expect(page.locator(".job b")).to_have_text(["beta", "alpha"])
    expect(page.locator(".job", has_text="beta")).to_be_focused()


def test_long_node_names_show_the_part_that_differs(hub, browse):
    def named(batch):
        node = f"gke-training-prod-a3-megagpu-pool-7f3a-x{batch.source.rank}.europe-west4.internal"
        return replace(batch, source=replace(batch.source, node=node))

    hub.add(training(collects()), alter=named)
    hub.run(15)
    names = browse(hub.url).locator(".row:not(.states) .name")
    assert [name[-7:] for name in names.all_text_contents()] == [f"7f3a-x{rank}" for rank in range(4)] * 2
    assert names.evaluate_all("all => all.every(name => name.scrollWidth <= name.clientWidth)")


def test_a_job_that_vanishes_does_not_stay_green(hub, browse):
    hub.add(training())
    hub.run(20)
    page = browse(hub.url)
    assert is_green(page)
    hub.lose_all_ranks()
    hub.run(20)
    expect(page.locator("#warning")).to_contain_text("has not heard from this job for 20 s")
    assert not is_green(page)
    assert page.title().startswith("stale")
    known = page.locator("#heat rect.l0").evaluate_all(
        "all => all.map(r => parseFloat(r.getAttribute('x')) + parseFloat(r.getAttribute('width')))"
    )
    assert max(known) == pytest.approx(50, abs=3)


@pytest.mark.parametrize("year", [2001, 2101])
def test_a_hub_that_goes_leaves_a_stale_page_whatever_the_browsers_clock(start_hub, browse, year):
    hub = start_hub()
    hub.add(training())
    hub.run(10)
    page = browse(hub.url, lambda page: page.clock.install(time=datetime(year, 1, 1)), may_fail_to_load=True)
    hub.run(10)
    expect(page.locator("#heat .axis")).not_to_have_text(page.locator("#heat .axis").text_content())
    assert is_green(page)
    assert page.locator(".warning:visible").count() == 0

    hub.stop()
    expect(page.locator("#lost")).to_contain_text(re.compile(r"Stale: this page is \d+ s old"))
    assert not is_green(page)
    assert page.title().startswith("stale")

    start_hub(port=hub.port)
    expect(page.locator("main")).to_contain_text("This hub has no job 'sim'")
    expect(page.locator("#lost")).to_be_hidden()


def test_a_hub_that_stalls_leaves_a_stale_page(hub, browse):
    hub.add(training())
    hub.run(10)
    page, released = browse(hub.url), threading.Event()
    hub.begin(lambda: released.wait(PATIENCE_SECONDS))
    try:
        expect(page.locator("main")).to_contain_text("Stale: the hub has not renewed this report")
        assert not is_green(page)
    finally:
        released.set()
    hub.run(1)
    expect(page.locator("main")).not_to_contain_text("Stale")
    assert is_green(page)


def test_a_request_without_an_answer_leaves_a_stale_page(hub, browse):
    hub.add(training())
    hub.run(10)
    page = browse(hub.url, lambda page: page.clock.install(), may_fail_to_load=True)
    page.route("**/*", lambda route: None)
    expect(page.locator("#lost")).to_contain_text("The hub does not answer")
    assert not is_green(page)
    page.unroute("**/*")
    expect(page.locator("#lost")).to_be_hidden()
    assert is_green(page)


def test_an_update_keeps_the_selection_the_scroll_and_what_is_unfolded(hub, browse):
    hub.add(training(collects()))
    hub.run(15)
    page = browse(hub.url, viewport={"width": 360, "height": 500})
    page.get_by_text("All figures").click()
    page.locator(".evidence li").select_text()
    state = "[scrollY, String(getSelection()), document.querySelector('details').open]"
    before, figures = page.evaluate(state), page.locator(".figures").text_content()
    assert all(before)
    hub.run(10)
    expect(page.locator(".figures")).not_to_have_text(figures)
    assert page.evaluate(state) == before
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator(".evidence li")).not_to_have_text(before[1])


def test_a_selection_does_not_hold_a_new_verdict_back(hub, browse):
    hub.add(training(during(lambda seconds: seconds > 10, collects())))
    hub.run(10)
    page = browse(hub.url)
    page.locator("main").select_text()
    hub.run(20)
    expect(page.locator("h1")).to_contain_text("rank 2 (node-1) costs")


def test_the_page_follows_the_colour_scheme(hub, browse):
    def brightness(scheme):
        style = browse(hub.url, color_scheme=scheme).evaluate("({...getComputedStyle(document.body)})")
        return [sum(map(int, re.findall(r"\d+", style[name]))) for name in ("backgroundColor", "color")]

    (light, on_light), (dark, on_dark) = brightness("light"), brightness("dark")
    assert min(light, on_dark) > 600
    assert max(dark, on_light) < 150


def test_several_jobs_are_listed_worst_first_also_behind_a_prefix_and_a_token(start_hub, browse):
    hub = start_hub(read_token="secret")
    hub.add(training(), "done", alter=leaving("finished", 5))
    hub.add(training(seconds=80, step_seconds=0.5), "fine")
    hub.add(training(collects(seconds=1), 80, 0.5), "slow")
    hub.add(training(hangs()), "stuck")
    hub.run(80)
    assert get(hub.url) is get(f"{hub.url}/page.json?job=slow") is None

    def forward(route):
        url = route.request.url.replace("/team/hub/", "/")
        route.fulfill(response=route.fetch(url=url, headers={"Authorization": "Bearer secret"}))

    page = browse(f"{hub.url}/team/hub/", lambda page: page.route("**/team/hub/**", forward))
    assert page.locator(".job b").all_text_contents() == ["stuck", "slow", "fine", "done"]
    page.locator(".job", has_text="slow").click()
    expect(page.locator("h1")).to_contain_text("rank 2 (node-1) costs")
    links = page.locator("a").evaluate_all("all => all.map(link => link.href)")
    assert [link.startswith(f"{hub.url}/team/hub/") for link in links] == [True] * 4
    hub.lose_all_ranks()
    hub.run(30)
    expect(page.locator("#warning")).to_contain_text("has not heard")
    page.get_by_text("All jobs").click()
    expect(page.locator(".job .pill")).to_have_text(["silent", "silent", "silent", "finished"])
    page.unroute_all(behavior="ignoreErrors")


def test_a_browser_that_has_been_given_the_token_keeps_up(start_hub, browse):
    hub = start_hub(read_token="secret")
    page = browse(hub.url + "/", http_credentials={"username": "me", "password": "secret"})
    hub.add(training(), "llama")
    hub.run(10)
    expect(page).to_have_title("healthy · llama · collexport")


def test_names_from_the_job_stay_text(hub, browse):
    hub.add(training(collects(), 80), NASTY, alter=with_nasty_names)
    hub.add(training(hangs()), NASTY, alter=with_nasty_names)
    hub.run(80)
    slow, hung = (job.run_id for job in hub.jobs.all)
    for query, places in [
        ("", [".job b"]),
        (f"?job={slow}", [".subject b", "h1", ".facts", "#collective header", ".story"]),
        (f"?job={hung}", ["h1", ".evidence", ".stack", ".places"]),
        ("?job=<script>window.hacked=1</script>", []),
    ]:
        page = browse(f"{hub.url}/{query}", may_fail_to_load=not places)
        for place in places:
            assert NASTY_AS_TEXT in page.locator(place).first.text_content()
        for name in page.locator("#heat .culprit .name").all():
            assert name.get_attribute("title") == f"rank 2 {NASTY_AS_TEXT}"
            assert name.text_content().endswith(NASTY_AS_TEXT[-13:])
        assert page.locator("script, img").count() == 1
        assert page.evaluate("window.hacked") is None
    expect(page.locator("#warning")).to_contain_text("has no job '<script>window.hacked=1</script>'")


def test_one_culprit_among_4096_ranks_has_a_row_of_its_own(hub, browse):
    hub.run_with_agents(training(collects(2718, seconds=1.5, every=1), 41, step_seconds=3), size=4096)
    page = browse(hub.url)
    assert (facts(page)["Rank"], facts(page)["Node"]) == ("2718", "node-339")
    assert hot_rows(page) == ["rank 2718", "2688-2815"]
    expect(page.locator("#heat .culprit")).to_be_in_viewport()
    expect(page.locator("#collective .culprit")).to_contain_text("rank 2718")
    assert page.locator("*").count() < 2000
    assert len(page.content()) < 100_000


def test_real_ranks_from_the_straggler_to_the_end_of_their_hub(start, browse):
    job = start(TRAIN, "--fault", "hoard", window_seconds=20, node="node-b")
    job.wait_for_status(lambda report: report["findings"])
    page = browse(job.url, may_fail_to_load=True)
    assert list(facts(page).values())[:3] == ["2", "node-b", "garbage collection"]
    assert "rank 2" in hot_rows(page)
    expect(page.locator("#collective .culprit rect.pause").first).to_be_visible()
    job.finish()
    expect(page.locator("#lost")).to_contain_text("The hub does not answer")
