"""Four-rank gloo jobs for the accuracy benchmark. Each runs with and without its fault."""

import json
import os
import random
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from benchmarks.scores import Baselines, Outcome, predicted
from tests.harness import PLANTED, Job, wait_for

SHAPES = ["ddp", "buckets", "fsdp", "overlapped", "tp_dp", "pp", "pp_dp", "pp_tp"]
DATA_PARALLEL = SHAPES[:5]
WITH_SECONDS, WITHOUT_SECONDS, HEALTHY_SECONDS = 17, 6, 240
TURN_SECONDS = 4  # of a fault that comes and goes
START_UP_SECONDS = 1.5  # in which the hub loads, and takes a core from the job
# Faults that come only in every so many steps. Their cost is measured over whole cycles.
CYCLES = {"checkpoint": 10, "blocked": 4, "rotating gc": 8}
# By the benchmark's name for it: the class that plants it, and the right cause.
STRAGGLERS = {
    "gc": ("KeepsRecords", "gc"),
    "data_loading": ("ReadsSlowly", "data_loading"),
    "checkpoint": ("Checkpoints", "checkpoint"),
    "compiling": ("Recompiles", "compiling"),
    "shared core": ("SharesItsCore", "cpu_starved"),
    "too many threads": ("HasTooManyThreads", "cpu_starved"),
    "gil_contention": ("SharesTheGil", "gil_contention"),
    "blocked": ("Uploads", "blocked"),
    "compute": ("Computes", "compute"),
    "comes and goes": ("Sleeps", "blocked"),
}
FAULTS = [*STRAGGLERS, "slow stage", "two culprits", "rotating gc", "rotating compute", "slow link"]


def faulty(number, keep=None):
    chance, fault = random.Random(number), FAULTS[number % len(FAULTS)]
    shape, planted, expected = _plan(fault, chance)
    in_turns = fault == "comes and goes"
    is_late = fault == "slow link" or chance.random() < 0.5
    kept = keep and keep / f"faulty-{number}"
    with _running(shape, *planted, fault=not is_late, kept=kept) as job:
        without = _watch(job, WITHOUT_SECONDS) if is_late else None
        during = _watch(job, 4 * TURN_SECONDS + 4 if in_turns else WITH_SECONDS, True, in_turns)
        baselines = _baselines(job.folder, during.began)
        without = without or _watch(job, WITHOUT_SECONDS)
        steps = _steps(job)
    outcome = Outcome(
        fault,
        f"{shape} with {' '.join(planted)}, {'late' if is_late else 'from the start'}",
        expected,
        ever_found=without.ever_found | during.ever_found,
        last_found=_found(during.report),
        seconds=WITH_SECONDS,
        state=during.report["state"],
        delay_seconds=during.delay_seconds,
        predicted=predicted(during.report, expected),
        gained=1 - without.step_seconds(steps) / during.step_seconds(steps, CYCLES.get(fault, 1)),
        baselines=baselines,
        stolen=max(during.stolen, without.stolen),
    )
    return _with_truth(outcome, during, kept)


def healthy(number, keep=None):
    shape = SHAPES[number % len(SHAPES)]
    kept = keep and keep / f"healthy-{number}"
    with _running(shape, fault=False, kept=kept) as job:
        period = _watch(job, HEALTHY_SECONDS)
        steps = _steps(job)
    outcome = Outcome(
        "none",
        shape,
        expected=set(),
        ever_found=period.ever_found,
        last_found=set(),
        seconds=HEALTHY_SECONDS,
        state=period.report["state"],
        predicted=period.report["lost_fraction"],
        gained=largest_chance_gain(steps),
    )
    return _with_truth(outcome, period, kept)


def _with_truth(outcome, period, kept):
    """Notes beside a kept recording what `recorded_runs` must find in it."""
    if kept:
        truth = {"fault": outcome.fault, "job": outcome.job, "expected": sorted(outcome.expected)}
        times = {"began_ns": int(period.began * 1e9), "ended_ns": int(period.ended * 1e9)}
        (kept / "truth.json").write_text(json.dumps(truth | {"gained": round(outcome.gained, 3)} | times))
    return outcome


def largest_chance_gain(steps):
    """The error of a measured gain: what removing no fault seems to gain or lose, tried at each second."""
    gains = []
    for second in range(int(steps[-1] - steps[0]) - WITH_SECONDS - WITHOUT_SECONDS):
        during, without = _Period(), _Period()
        during.began = steps[0] + second
        during.ended = without.began = during.began + WITH_SECONDS
        without.ended = without.began + WITHOUT_SECONDS
        gains.append(1 - without.step_seconds(steps) / during.step_seconds(steps))
    return max(gains, key=abs)


def _plan(fault, chance):
    shape, (culprit, second) = chance.choice(SHAPES), chance.sample(range(4), 2)
    seconds = round(chance.uniform(0.03, 0.08), 3)
    if fault in STRAGGLERS:
        name, cause = STRAGGLERS[fault]
        seconds *= 2 if fault == "comes and goes" or shape not in DATA_PARALLEL else 1
        return shape, [f"{name}:{culprit}:{seconds}"], {("straggler", (culprit,), cause)}
    if fault == "slow stage":
        shape = chance.choice(SHAPES[5:])
        ranks = (culprit,) if shape == "pp" else (culprit & ~1, culprit | 1)
        return (
            shape,
            [f"SlowsItsLayers:{rank}:{seconds + 0.02:.3f}" for rank in ranks],
            {("straggler", ranks, "blocked")},
        )
    shape = chance.choice(DATA_PARALLEL)
    if fault == "two culprits":
        expected = {("straggler", (culprit,), "data_loading"), ("straggler", (second,), "gc")}
        return shape, [f"ReadsSlowly:{culprit}:{seconds}", f"KeepsRecords:{second}:0.06"], expected
    if fault == "slow link":
        return (
            chance.choice(SHAPES[:3]),
            [f"LosesBandwidth:{culprit}:{seconds}"],
            {("slow_transfer", (), "unknown")},
        )
    name = "CollectsInTurn" if fault == "rotating gc" else "HasUnevenBatches"
    return shape, [f"{name}:0:{seconds}"], {("rotating", (), fault.split()[1])}


class _Period:
    def __init__(self):
        self.began = self.ended = time.monotonic()
        self.ever_found, self.report, self.delay_seconds = set(), None, None
        self.stolen = 0.0

    def step_seconds(self, steps, cycle=1):
        # The first two may still feel the change.
        inside = [at for at in steps if max(self.began, steps[0] + START_UP_SECONDS) < at < self.ended][2:]
        count = (len(inside) - 1) // cycle * cycle
        return (inside[-1] - inside[-1 - count]) / count


@contextmanager
def _running(*arguments, fault, kept):
    with tempfile.TemporaryDirectory() as folder:
        if fault:
            Path(folder, "fault").touch()
        job = Job(Path(folder), PLANTED, *arguments, ranks=1, env={"RECORD_CALLS": "1"})
        try:
            wait_for(lambda: _steps(job), lambda: f"the first step:\n{job.log}")
            yield job
            if kept:
                shutil.copytree(next((job.folder / "recordings").iterdir()), kept)
        finally:
            job.kill()


def _watch(job, seconds, fault=False, in_turns=False):
    period, switch, stolen_before = _Period(), job.folder / "fault", _stolen_seconds()
    while (age := period.ended - period.began) < seconds:
        is_on = fault and not (in_turns and age // TURN_SECONDS % 2)
        switch.touch() if is_on else switch.unlink(missing_ok=True)
        time.sleep(0.25)
        period.report, period.ended = job.status() or period.report, time.monotonic()
        if period.report and period.report["findings"]:
            period.ever_found |= _found(period.report)
            period.delay_seconds = period.delay_seconds or period.ended - period.began
    period.stolen = (_stolen_seconds() - stolen_before) / age
    return period


def _stolen_seconds():
    """For how long a virtual machine's host has kept its average core from running."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def _found(report):
    return {(f["kind"], tuple(f["ranks"]), f["cause"]) for f in report["findings"]}


def _steps(job):
    path = job.folder / "steps"
    return [float(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _baselines(folder, since):
    baselines, calls = Baselines(), defaultdict(dict)
    for rank in range(4):
        for line in (folder / f"calls-{rank}").read_text().split("\n")[:-1]:
            group, sequence, operation, start, duration = line.split()
            if float(start) > since:
                baselines.waited[rank] += 0 if duration == "None" else float(duration)
                if operation not in ("SEND", "RECV"):
                    calls[group, sequence][rank] = float(start)
    for starts in calls.values():
        baselines.note(starts, {})
    return baselines
