"""How often the verdict is right: `python -m benchmarks.accuracy PART [--faulty N] [--healthy N]`.

`recorded` replays stored runs of `real`. `shared` simulates jobs in which many ranks are late.
`steps` simulates training loops in which all ranks lose time alike, or none does.
`large` simulates jobs of 64 to 1,024 ranks, or of `--ranks`, and `slices` small ones with too many events.
Each run is made from its number, so `--first N --faulty 1` repeats one.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import real_runs, recorded_runs, simulated_runs, step_runs
from benchmarks.scores import table


def simulated(load, faulty, healthy):
    return [
        (partial(simulated_runs.faulty, load=load), faulty),
        (partial(simulated_runs.healthy, load=load), healthy),
    ]


def parts(keep=None, sizes=()):
    """Each part has a function for a faulty run and one for a healthy run, each with its count."""
    stored, large = recorded_runs, simulated_runs.Load(sizes=sizes or (64, 128, 256, 512, 1024))
    return {
        "real": [(partial(real_runs.faulty, keep=keep), 112), (partial(real_runs.healthy, keep=keep), 8)],
        "recorded": [(stored.faulty, len(stored.FAULTY)), (stored.healthy, len(stored.HEALTHY))],
        "simulated": simulated(simulated_runs.USUAL, 240, 1000),
        "shared": [(simulated_runs.shared, 200)],
        "steps": [(step_runs.faulty, 200), (step_runs.healthy, 1000)],
        "large": simulated(large, 104, 25),
        "slices": simulated(simulated_runs.SLICES, 52, 50),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts())
    parser.add_argument("--faulty", type=int, help="runs with a planted fault")
    parser.add_argument("--healthy", type=int, help="runs without; a real one lasts four minutes")
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    parser.add_argument("--keep", type=Path, help="a folder for the recordings of real runs")
    parser.add_argument("--ranks", type=int, nargs="+", help="the sizes of large jobs, as powers of two")
    options = parser.parse_args()
    outcomes, counts = [], (options.faulty, options.healthy)
    for (run, default), given in zip(parts(options.keep, options.ranks)[options.part], counts, strict=False):
        for number in range(options.first, default if given is None else options.first + given):
            outcomes.append(run(number))
            print(f"{number:4} {outcomes[-1]}", flush=True)
    print(f"\n{table(outcomes)}")
