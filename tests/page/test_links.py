"""Tests which job a link to the page leads to, as jobs and hubs come and go."""

import html
import re
from dataclasses import replace

import httpx
import pytest

from collexport.hub.jobs.registry import KEEP_NS
from collexport.protocol.events import SECOND_NS
from collexport.recording.recorder import Archive
from tests.harness import PATIENCE_SECONDS
from tests.hub.feeding import leaving
from tests.page.simulated_hub import training
from tests.simulation.ranks import BOOT_NS


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "runs", 10**8, "")


def fetch(hub, query=""):
    return httpx.get(f"{hub.url}/{query}", trust_env=False, timeout=PATIENCE_SECONDS)


def links(hub):
    """The list's links, by run id."""
    found = re.findall(r'<a href="([^"]*)"[^>]*class="job.*?run (\w+)', fetch(hub).text)
    return {run_id: html.unescape(link) for link, run_id in found}


def run_at(hub, link):
    return re.search(r"<footer>run (\w+)", fetch(hub, link).text)[1]


def restarted_at(seconds):
    """For `alter`: other processes, which report from this time on."""

    def alter(batch):
        source = replace(batch.source, member=f"second {batch.source.rank}", pid=batch.source.pid + 100)
        return replace(batch, source=source) if batch.until_ns > BOOT_NS + seconds * SECOND_NS else None

    return alter


def test_links_to_namesakes_outlive_a_restart_of_the_hub(start_hub, archive):
    hub = start_hub(archive=archive)
    for launch in "ab":
        hub.add(training(), launch=launch)
    hub.run(2)
    before, listed = list(hub.jobs.all), links(hub)
    hub.stop()

    again = start_hub(archive=archive)
    for job in before:
        again.add(training(), launch=job.info.launch, label=job.label)
    again.run(2)
    for old, new in zip(before, again.jobs.all, strict=True):
        assert run_at(again, listed[old.run_id]) == run_at(again, f"?job={old.run_id}") == new.run_id


@pytest.mark.parametrize("restarts", [0, 1], ids=["the first of its name", "a namesake"])
def test_a_link_follows_its_job_to_the_next_attempt_and_the_list_keeps_the_last(hub, restarts):
    for number, launch in enumerate("ab"):
        hub.add(training(), launch=launch, **({"alter": leaving("failed", 3)} if number == restarts else {}))
    hub.add(training(), launch="ab"[restarts], alter=restarted_at(10))
    hub.run(2)
    before = links(hub)
    hub.run(12)
    failed, other, successor = (hub.jobs.all[index].run_id for index in (restarts, 1 - restarts, 2))
    assert (run_at(hub, before[failed]), run_at(hub, before[other])) == (successor, other)
    assert [run_at(hub, link) == run_id for run_id, link in links(hub).items()] == [True] * 3


def test_the_page_of_a_forgotten_job_points_to_its_recording(start_hub, archive):
    hub = start_hub(archive=archive)
    for _ in range(2):
        hub.add(training(), "my job", alter=leaving("finished", 3))
    hub.run(5)
    jobs, listed = list(hub.jobs.all), links(hub)
    hub.lose_all_ranks()
    hub.run(KEEP_NS // SECOND_NS + 5)
    for query in (listed[jobs[1].run_id], f"?job={jobs[1].run_id}"):
        answer = fetch(hub, query)
        assert (answer.status_code, f"collexport analyze {jobs[1].recorder.path}" in answer.text) == (
            404,
            True,
        )
    assert "collexport analyze /" not in fetch(hub, "?job=another").text
