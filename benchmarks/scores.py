"""Scores the runs of the accuracy benchmark."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

# The targets are set for faults that cost at least this much.
MIN_COST = 0.10
QUICK_COST = 0.20
COST_TOLERANCE = 0.05
# A machine whose host takes more of its time than this has no steady pace to measure a gain against.
STEADY_STOLEN = 0.02


@dataclass
class Baselines:
    """Two simple rules. They are told how many culprits there are, which they could not know."""

    last_arrivals: Counter = field(default_factory=Counter)
    waited: Counter = field(default_factory=Counter)

    def note(self, starts, durations):
        """One collective. Both are by rank."""
        self.last_arrivals[max(starts, key=starts.get)] += 1
        self.waited.update(durations)

    def name(self, count):
        least_waiting = sorted(self.waited, key=self.waited.get)
        return {rank for rank, _ in self.last_arrivals.most_common(count)}, set(least_waiting[:count])


@dataclass
class Outcome:
    fault: str
    job: str
    expected: set  # of kinds, ranks and causes
    ever_found: set
    last_found: set
    seconds: float  # of the job's time
    state: str
    delay_seconds: float | None = None  # from the fault's start to the first finding
    predicted: float = 0.0
    gained: float = 0.0
    baselines: Baselines = field(default_factory=Baselines)
    stolen: float = 0.0  # the share of CPU time that the host took, with the fault or without

    @property
    def culprits(self):
        return {rank for _, ranks, _ in self.expected for rank in ranks}

    @property
    def accuses_an_innocent(self):
        return any(set(ranks) - self.culprits for _, ranks, _ in self.ever_found)

    @property
    def has_right_ranks(self):
        named = [
            {(kind, rank) for kind, ranks, _ in s for rank in ranks or [None]}
            for s in (self.last_found, self.expected)
        ]
        return named[0] == named[1] and not self.accuses_an_innocent

    @property
    def has_right_cause(self):
        return self.has_right_ranks and _causes(self.last_found) == _causes(self.expected)

    @property
    def has_wrong_cause(self):
        return any(cause != "unknown" for _, cause in _causes(self.ever_found) - _causes(self.expected))

    def __str__(self):
        is_right = self.has_right_cause and not self.has_wrong_cause if self.expected else not self.ever_found
        delay = "" if self.delay_seconds is None else f" after {self.delay_seconds:.1f} s"
        found = "right" if is_right else f"MISSED, found {sorted(self.ever_found)}"
        return (
            f"{self.fault} in {self.job}: {found}{delay}; "
            f"predicted {self.predicted:.3f}, gained {self.gained:.3f}; {self.state}"
        ) + f"; {self.stolen:.1%} stolen" * bool(self.stolen)


def predicted(report, expected):
    """Two faults are removed at once, and for that the job's own figure is the prediction."""
    findings = report["findings"]
    return findings[0]["lost_fraction"] if len(findings) == len(expected) == 1 else report["lost_fraction"]


def table(outcomes):
    faulty = [outcome for outcome in outcomes if outcome.expected]
    counted = [outcome for outcome in faulty if outcome.gained >= MIN_COST]
    by_fault = defaultdict(list)
    for outcome in counted:
        by_fault[outcome.fault].append(outcome)
    head = "fault|runs|right ranks|right cause|wrong cause|cost within 0.05|worst error|slowest report at 20%"
    rows = [[*head.split("|"), "last most often", "waits least"], ["---"] * 10]
    unsteady = [outcome for outcome in counted if outcome.stolen > STEADY_STOLEN]
    parts = {**by_fault, "all": counted, "of those, on an unsteady machine": unsteady}
    rows += [_row(name, runs) for name, runs in parts.items() if runs]
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows] if counted else []

    if faulty:
        cheap, unjust = len(faulty) - len(counted), sum(outcome.accuses_an_innocent for outcome in faulty)
        lines.append(f"\nLeft out, since their fault cost less than {MIN_COST:.0%}: {cheap} runs.")
        lines.append(f"Of all {len(faulty)} runs, {unjust} ever named an innocent rank.")
    if healthy := [outcome for outcome in outcomes if not outcome.expected]:
        alarms, minutes = sum(bool(o.ever_found) for o in healthy), sum(o.seconds for o in healthy) / 60
        lines.append(f"Healthy: {alarms} of {len(healthy)} runs had a finding, in {minutes:.0f} minutes.")
        lines.append(f"Their last states: {dict(Counter(outcome.state for outcome in healthy))}.")
    return "\n".join(lines)


def _row(name, runs):
    errors = [abs(run.predicted - run.gained) for run in runs]
    delays = [run.delay_seconds or float("inf") for run in runs if run.gained >= QUICK_COST]
    # A rule that always names a rank is wrong where none is to blame.
    guesses = [(run.baselines.name(max(1, len(run.culprits))), run.culprits) for run in runs]
    return [
        name,
        len(runs),
        sum(run.has_right_ranks for run in runs),
        sum(run.has_right_cause for run in runs),
        sum(run.has_wrong_cause for run in runs),
        sum(error <= COST_TOLERANCE for error in errors),
        f"{max(errors):.2f}",
        "" if not delays else "never" if max(delays) == float("inf") else f"{max(delays):.0f} s",
        *(sum(named[rule] == culprits for named, culprits in guesses) for rule in (0, 1)),
    ]


def _causes(found):
    return {(rank, cause) for _, ranks, cause in found for rank in ranks or [None]}
