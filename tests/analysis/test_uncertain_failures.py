"""Where the evidence fits two explanations, the verdict gives both."""

import signal

from collexport.protocol.events import ExitInfo, Joining
from tests.analysis.test_failures import Script, waiting_for_rank_3
from tests.analysis.test_hang_shapes import WORKING, rank_0_outlives_training, watch


def test_sigterm_to_all_may_be_the_launchers_answer_to_the_end_of_one():
    job = Script()
    for rank in range(4):
        job.exit(rank, -signal.SIGTERM, after=0.05 * (rank != 1))
    assert (job.after(2), job.verdict.state) == ([], "stopped")
    assert "as a whole, or by its launcher after a signal had ended one rank" in job.verdict.summary


def test_a_silent_rank_hangs_the_job_only_when_it_is_not_seen_to_compute():
    job = waiting_for_rank_3()
    assert job.after(70, silent=[3], computing=[3]) == [("hang", (3,))]
    (finding,) = job.verdict.findings
    assert (job.verdict.state, finding.cause) == ("degraded", "compute")
    assert job.after(31, silent=[3]) == [("hang", (3,))]
    assert (job.verdict.state, "with no sign of work" in job.verdict.findings[0].summary) == ("hung", True)


def test_of_several_ranks_that_are_not_heard_in_init_none_is_accused():
    job = Script(present=[0, 1])
    assert watch(job, 60, [0, 1], is_connecting=True, joining=Joining(job.now_ns, None)) == [("hang", ())]
    (finding,) = job.verdict.findings
    assert finding.summary.startswith("ranks 2, 3 have not joined, or are not monitored; ")
    assert finding.evidence["missing"] == [2, 3]


def test_a_finish_is_clean_only_once_the_exit_codes_have_come():
    job, _ = rank_0_outlives_training()
    assert (job.after(6, silent=[0]), job.verdict.state) == ([], "finished")
    assert job.verdict.summary == "training has finished, but it is not known how rank 0 then exited"
    job.exit(0, 0)
    job.after(1)
    assert job.verdict.summary == "the job has finished"


def test_a_rank_whose_launcher_ends_it_after_training_needs_no_exit_code():
    job = Script(1)
    job.send(0, farewell=ExitInfo("finished", job.now_ns, is_final=True))
    assert (job.after(1), job.verdict.summary) == ([], "the job has finished")


def test_ranks_that_vanish_are_not_said_to_have_been_killed():
    job, one = Script(2), waiting_for_rank_3()
    for rank in range(2):
        job.exit(rank, None, got_sigterm=False)
    one.exit(3, None, got_sigterm=False)
    assert (job.after(2), one.after(2)) == ([], [("rank_lost", (3,))])
    for text in job.verdict.summary, one.verdict.findings[0].remedy:
        assert "another signal or os._exit" in text


def test_a_rank_that_uses_a_core_may_only_be_polling():
    job = waiting_for_rank_3()
    watch(job, 60, shows=WORKING)
    assert "is still working or polling at train.py:1" in job.verdict.findings[0].summary


def test_ranks_that_all_stand_still_may_be_idle_on_purpose():
    job = Script()
    job.step()
    watch(job, 60)
    assert job.verdict.findings[0].summary.endswith("which is a hang unless the job is idle on purpose")
