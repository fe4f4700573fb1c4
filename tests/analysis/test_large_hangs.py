from unittest.mock import patch

from collexport.analysis.failures.rank_state import RankState
from collexport.protocol.events import SECOND_NS
from tests.analysis.test_failures import NOW, Script


def test_ranks_that_wait_together_do_not_each_ask_about_all_others():
    size = 300
    script = Script(size)
    for rank in set(range(size)) - {7}:
        script.start(rank)
    with patch.object(RankState, "has_issued", autospec=True, side_effect=RankState.has_issued) as asked:
        verdict = script.detector.verdict(script.now_ns + 90 * SECOND_NS, NOW, 60 * SECOND_NS, (), True)
    assert [(finding.kind, finding.ranks) for finding in verdict.findings] == [("hang", (7,))]
    assert asked.call_count < 3 * size
