"""When the hub tells every `collexport run --stop-on` to end its job."""

from collexport.hub.jobs.stopping import EVIDENCE_WAIT_NS, StopDecision
from collexport.report import Report
from tests.analysis.test_hardware import finding


def report(*findings, state="hung"):
    return Report(generated_at="", state=state, summary="", findings=findings)


def reason_after(*moments):
    decision = StopDecision()
    for now_ns, (each, is_evidence_safe) in enumerate(moments):
        decision.consider(each, ["hang"], is_evidence_safe, 1 + now_ns * (EVIDENCE_WAIT_NS // 2 + 1))
    return decision.reason


def test_it_waits_for_the_evidence_but_not_for_ever():
    hung = report(finding("hang"))
    assert [bool(reason_after(*[(hung, False)] * count)) for count in (1, 2, 3)] == [False, False, True]
    assert reason_after((hung, True)) == hung.findings[0].summary


def test_a_finding_that_clears_stops_the_job_only_if_a_node_has_been_told():
    assert reason_after((report(finding("hang")), False), (report(state="healthy"), True)) is None
    assert reason_after((report(finding("hang")), True), (report(state="healthy"), True))


def test_other_kinds_a_hang_that_may_end_and_a_finished_job_stop_nothing():
    spared = report(finding("straggler"), finding("hang", may_end=True))
    assert reason_after((spared, True), (report(finding("hang"), state="finished"), True)) is None
