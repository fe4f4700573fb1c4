import signal
from dataclasses import replace

import pytest

from collexport.hub.api.limits import Refused
from collexport.hub.jobs.log_relay import JobLog
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.events import SECOND_NS, ExitInfo
from collexport.protocol.wire import Observation, Request
from tests.hub.feeding import feed, leaving, see_exit, with_pauses
from tests.simulation.probes import job_info
from tests.simulation.ranks import BOOT_NS


def after(seconds, batch):
    return batch.until_ns > BOOT_NS + seconds * SECOND_NS


def test_a_finding_is_logged_once_when_it_appears_and_once_when_it_clears(jobs):
    _, logs = feed(jobs, with_pauses(60, until=20), job_info(window=20))
    appeared, cleared = logs[0]
    assert appeared.startswith("rank 2 (node-1) costs this job ")
    assert "generation-2 pauses of 0.25 s" in appeared
    assert "set off at train.py:88 in log_step.\n  Fix: " in appeared
    assert cleared.startswith("cleared: ")
    assert logs[1:] == [[], [], []]


def test_the_next_rank_logs_when_rank_0_is_silent(jobs):
    _, logs = feed(
        jobs,
        with_pauses(70),
        job_info(window=20),
        alter=lambda batch: None if batch.source.rank == 0 and after(15, batch) else batch,
    )
    assert [len(log) for log in logs] == [1, 1, 0, 0]
    assert (jobs.all[0].report.state, jobs.all[0].report.ranks_reporting) == ("unknown", 3)


def test_a_message_is_offered_until_it_is_confirmed():
    log = JobLog()
    log.add("first")
    log.add("second")
    log.confirm("an id from another hub")
    (first, _, _), second = log.take(rank=0, now_ns=0)
    assert log.take(rank=1, now_ns=SECOND_NS) == []
    assert len(log.take(rank=1, now_ns=60 * SECOND_NS)) == 2
    log.confirm(first)
    assert log.take(rank=0, now_ns=60 * SECOND_NS) == [second]


@pytest.mark.parametrize("culprit", [0, 3, None])
def test_the_verdict_holds_when_the_nodes_clocks_differ(jobs, culprit):
    job, _ = feed(jobs, with_pauses(culprit=culprit), clocks_ns=(-500 * SECOND_NS, 7200 * SECOND_NS))
    assert [finding.ranks for finding in job.report.findings] == ([] if culprit is None else [(culprit,)])
    assert job.report.state == ("healthy" if culprit is None else "degraded")


@pytest.mark.parametrize("outcome", ["finished", "stopped"])
def test_the_ranks_farewells_give_the_last_state_and_the_findings_stay(jobs, outcome):
    job, logs = feed(jobs, with_pauses(), alter=leaving(outcome, at_seconds=19))
    jobs.tick(job.last_seen_ns + SECOND_NS)
    assert (job.report.state, len(job.report.findings), len(logs[0])) == (outcome, 1, 2)
    assert logs[0][1].startswith("this run has made ")


def test_on_other_nodes_the_rank_that_goes_without_sigterm_is_the_lost_one(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None), clocks_ns=(0, 900 * SECOND_NS))
    for rank, seconds in [(3, 0.0), (0, 0.1), (1, 0.1), (2, 0.11)]:
        see_exit(jobs, job, rank, job.last_seen_ns + int(seconds * SECOND_NS), got_sigterm=rank != 3)
    jobs.tick(job.last_seen_ns + 3 * SECOND_NS)
    assert [(f.kind, f.ranks) for f in job.report.findings] == [("rank_lost", (3,))]


def test_a_node_whose_connection_closes_is_lost_only_if_it_does_not_come_back(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None))
    jobs.note_closed(3, job.last_seen_ns)
    jobs.tick(job.last_seen_ns + SECOND_NS)
    assert job.report.findings == ()
    jobs.tick(job.last_seen_ns + 3 * SECOND_NS)
    assert [(f.kind, f.ranks) for f in job.report.findings] == [("rank_lost", (3,))]


def test_a_silent_rank_that_its_agent_still_sees_is_not_lost_with_its_connection(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None))
    jobs.note_closed(3, now_ns := job.last_seen_ns)
    alive = Observation(None, None, False, False)
    jobs.receive(
        Request(job.ranks[3].latest.without_events(now_ns), now_ns, None, "", "", alive), now_ns, "new"
    )
    jobs.tick(now_ns + 3 * SECOND_NS)
    assert (job.has_ended, job.report.findings) == (False, ())


def test_a_rank_whose_agent_was_killed_with_it_is_not_blamed_when_the_job_is_stopped(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None))
    jobs.note_closed(3, job.last_seen_ns)
    for rank in range(3):
        see_exit(jobs, job, rank, job.last_seen_ns + SECOND_NS // 10, -signal.SIGTERM, got_sigterm=True)
    jobs.tick(job.last_seen_ns + 3 * SECOND_NS)
    assert (job.report.state, job.report.findings) == ("stopped", ())


def test_the_verdict_on_a_death_waits_for_the_agents_of_the_other_nodes(jobs):
    job, _ = feed(jobs, with_pauses(5, culprit=None))
    first_ns = job.last_seen_ns + SECOND_NS // 10
    see_exit(jobs, job, 0, first_ns, -signal.SIGTERM, got_sigterm=True)
    jobs.tick(first_ns + SECOND_NS)
    see_exit(jobs, job, 3, first_ns - SECOND_NS // 20, -signal.SIGSEGV)
    jobs.tick(first_ns + 3 * SECOND_NS)
    assert [(f.kind, f.ranks) for f in job.report.findings] == [("rank_lost", (3,))]


def test_a_connection_that_is_opened_again_is_no_death(jobs):
    def alter(batch):
        jobs.note_closed(1, batch.until_ns - SECOND_NS // 4)
        return batch

    assert feed(jobs, with_pauses(10, culprit=None), alter=alter)[1] == [[]] * 4


def test_ranks_that_vanish_do_not_make_a_finished_job(jobs):
    def alter(batch):
        if not after(10, batch):
            return batch
        return replace(batch, farewell=ExitInfo("finished", batch.until_ns)) if batch.source.rank else None

    assert feed(jobs, with_pauses(25, culprit=None), alter=alter)[0].report.state == "unknown"


def restarted(batch):
    return replace(batch, source=replace(batch.source, member=f"{batch.source.member} again"))


def test_a_jobs_own_hub_refuses_the_ranks_of_a_later_run():
    jobs = Jobs(shared=False)
    feed(jobs, with_pauses(2))
    with pytest.raises(Refused):
        feed(jobs, with_pauses(2), alter=restarted)


def test_on_a_shared_hub_a_later_run_takes_the_place_of_the_earlier(jobs):
    first, _ = feed(jobs, with_pauses(2))
    second, _ = feed(jobs, with_pauses(2), alter=restarted)
    jobs.tick(second.last_seen_ns + SECOND_NS)
    assert (first.has_ended, second.has_ended, jobs.find("sim")) == (True, False, [second])


def test_a_shared_hub_forgets_a_job_that_it_no_longer_hears(jobs):
    job, _ = feed(jobs, with_pauses(2))
    jobs.tick(job.last_seen_ns + 3601 * SECOND_NS)
    assert jobs.all == []


def test_a_rank_that_has_sent_only_an_old_batch_does_not_count_as_reporting(jobs):
    job, _ = feed(jobs, with_pauses(10, culprit=None))
    assert job.report.state == "healthy"
    old, now_ns = job.ranks[1].latest, job.last_seen_ns + 3 * SECOND_NS
    jobs.receive(Request(old, now_ns, None, ""), now_ns, 1)
    jobs.tick(now_ns)
    assert (job.report.state, job.report.ranks_reporting) == ("unknown", 3)
