from unittest.mock import patch

from collexport.analysis.failures.rank_state import RankState
from tests.analysis.test_failures import Script


def test_ranks_that_wait_together_do_not_each_ask_about_all_others():
    size = 300
    script = Script(size)
    for rank in set(range(size)) - {7}:
        script.start(rank)
    with patch.object(RankState, "has_issued", autospec=True, side_effect=RankState.has_issued) as asked:
        assert script.after(90) == [("hang", (7,))]
    assert asked.call_count < 3 * size
