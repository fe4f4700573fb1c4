"""How often `collexport compare` sees a change between simulated runs: `python -m benchmarks.comparisons`."""

import argparse
from itertools import combinations, product

from collexport.analysis.comparison import compare
from tests.recording.compared import JOBS, changed, simulated


def row(name, runs, seconds):
    same = [simulated(name, seed, seconds=seconds) for seed in range(runs)]
    slower = [simulated(name, runs + seed, True, seconds) for seed in range(runs // 2)]
    alike = [compare(*pair) for pair in combinations(same, 2)]
    planted = [set(changed(compare(*pair))) for pair in product(same, slower)]
    counts = [
        (sum(any(d.verdict == "changed" and d.topic != "finding" for d in each) for each in alike), alike),
        (sum(bool(names & {"step time", "step time without breaks"}) for names in planted), planted),
        (sum("data_loading" in names for names in planted), planted),
    ]
    return f"| {name} | {' | '.join(f'{count} of {len(pairs)}' for count, pairs in counts)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=14, help="of each job; half as many more are slowed")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    print("| job | false changes | step time found | share found |\n|---|---|---|---|")
    for name in JOBS:
        print(row(name, arguments.runs, arguments.seconds), flush=True)
