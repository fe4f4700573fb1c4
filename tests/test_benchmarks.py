"""Each benchmark runs to its last line. Its figures are not judged."""

import pytest

from tests.benchmarking import output_of
from tests.harness import ROOT

pytestmark = [pytest.mark.job, pytest.mark.parallel]

BRIEF_RUNS = {
    "accuracy real --faulty 1 --healthy 0": "\n| ",
    "accuracy simulated --faulty 1 --healthy 1": "\n| ",
    "accuracy large --ranks 64 --faulty 1 --healthy 0": "\n| ",
    "accuracy recorded --faulty 1 --healthy 0": "\n| ",
    "accuracy shared --faulty 1": "Healthy: 0 of 1 ",
    "accuracy steps --faulty 1 --healthy 1": "Healthy: 0 of 1 ",
    "agent --ranks 2 --seconds 1": "exit codes [75, 75]",
    "analyze table 3000": " s of CPU, ",
    "comparisons --runs 2 --seconds 6": "\n| ",
    "hub --ranks 136 --sound-seconds 1 --seconds 2 --json": '"ranks": 136',
    "overhead steps --rounds 1": "\n  python ",
    "overhead pace --seconds 2": " of the bare pace",
    "soak long --minutes 0.05": "dropped [0, 0, 0, 0]",
    "steps plain --brief": "| plain | ",
    "timings enable --runs 1": "enable() after init_process_group",
}
IN_TESTS_DEVICE = {"device", "device_verdicts"}


@pytest.mark.parametrize(("command", "words"), BRIEF_RUNS.items(), ids=list(BRIEF_RUNS))
def test_a_benchmark_runs(native_cache, command, words):
    assert words in output_of(command, native_cache)


def test_no_benchmark_is_left_out():
    programs = {path.stem for path in ROOT.glob("benchmarks/*.py") if "argparse" in path.read_text()}
    assert programs == {command.split()[0] for command in BRIEF_RUNS} | IN_TESTS_DEVICE
