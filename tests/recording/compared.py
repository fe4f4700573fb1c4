"""Simulated jobs of several kinds, to be compared with themselves and with a planted change."""

import random

from collexport.analysis.comparison import ComparedRun
from collexport.analysis.run_summary import summarize
from tests.simulation.loops import all_spend, evaluates, starts_up, training, varying
from tests.simulation.watching import Watched

PLANTED_SHARE = 0.1


def drifting(seed, sigma=0.02, memory_steps=30):
    """All ranks' pace wanders, as on a shared machine."""
    chance, scales, kept = random.Random(seed), [0.0], 1 - 1 / memory_steps

    def length(rank, step):
        while len(scales) <= step:
            scales.append(kept * scales[-1] + chance.gauss(0, sigma * (1 - kept**2) ** 0.5))
        return 1 + scales[step]

    return length


# Each gives a job's parts and its options, and the time of its mean step.
JOBS = {
    "steady": lambda seed: ([], {}, 0.102),
    "start-up, loading and GC": lambda seed: (
        [starts_up(2), all_spend("data_loading", 0.008), all_spend("gc", 0.02, every=7)],
        {},
        0.113,
    ),
    "varying batch lengths": lambda seed: ([], {"length": varying(0.15)}, 0.118),
    "evaluations": lambda seed: ([evaluates(0.5, every=80)], {}, 0.108),
    "a pace that drifts": lambda seed: ([], {"length": drifting(seed)}, 0.102),
}


def simulated(name, seed, is_planted=False, seconds=60):
    """The planted change is a tenth of a step more in data loading."""
    parts, options, step_seconds = JOBS[name](seed)
    parts += [all_spend("data_loading", PLANTED_SHARE * step_seconds)] * is_planted
    return compared(Watched(training(*parts, seconds=seconds, **options), seed=seed))


def compared(watched):
    return ComparedRun(watched.last, summarize(watched.snapshot))


def changed(differences):
    return [each.name for each in differences if each.verdict == "changed"]
