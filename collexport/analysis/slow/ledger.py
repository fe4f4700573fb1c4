"""The charges of the current window, folded into a bounded number of sums."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from collexport.analysis.slow.excess import Charge
from collexport.events import SECOND_NS

# Delays count as separate only if they come in different steps and this far apart, so that one
# checkpoint with many collectives, or a few slow steps at the start, is a single episode.
EPISODE_NS = SECOND_NS
MIN_EPISODES_IN_WINDOW = 10
MAX_LINES = 16


@dataclass(slots=True)
class Episode:
    """What one rank cost the job in about a second, or in one step if that is longer."""

    first_ns: int
    last_ns: int
    step: int
    gc_ns: int = 0
    other_ns: int = 0
    sole_ns: int = 0
    pauses: Counter[int] = field(default_factory=Counter)  # by generation
    pause_ns: Counter[int] = field(default_factory=Counter)  # by generation
    line_ns: Counter[str] = field(default_factory=Counter)  # by the line that set the pause off


@dataclass(slots=True)
class _Coverage:
    first_ns: int
    judged_ns: int = 0
    unjudged_ns: int = 0


class Ledger:
    def __init__(self) -> None:
        self.episodes: defaultdict[int, deque[Episode]] = defaultdict(deque)
        self._coverage: deque[_Coverage] = deque()
        self._run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)

    def book(self, charge: Charge, window_ns: int) -> None:
        """Charges come in the order of time."""
        stretch = charge.stretch
        if not self._coverage or stretch.end_ns - self._coverage[-1].first_ns >= EPISODE_NS:
            self._coverage.append(_Coverage(stretch.end_ns))
        if charge.judged:
            self._coverage[-1].judged_ns += stretch.end_ns - stretch.begin_ns
        else:
            self._coverage[-1].unjudged_ns += stretch.end_ns - stretch.begin_ns
        if not (charge.gc_ns or charge.other_ns):
            return

        episodes = self.episodes[stretch.rank]
        length_ns = min(EPISODE_NS, window_ns // MIN_EPISODES_IN_WINDOW)
        if not episodes or (
            stretch.step != episodes[-1].step and stretch.end_ns - episodes[-1].first_ns >= length_ns
        ):
            episodes.append(Episode(stretch.end_ns, stretch.end_ns, stretch.step))
        episode = episodes[-1]
        episode.last_ns, episode.step = stretch.end_ns, stretch.step
        episode.gc_ns += charge.gc_ns
        episode.other_ns += charge.other_ns
        episode.sole_ns += charge.sole_ns
        for pause in charge.pauses:
            episode.pauses[pause.generation] += 1
            episode.pause_ns[pause.generation] += pause.end_ns - pause.start_ns
            if pause.where and (pause.where in episode.line_ns or len(episode.line_ns) < MAX_LINES):
                episode.line_ns[pause.where] += pause.end_ns - pause.start_ns

    def note_run_queue(self, rank: int, time_ns: int, total_ns: int) -> None:
        samples = self._run_queue[rank]
        if not samples or time_ns - samples[-1][0] >= EPISODE_NS:
            samples.append((time_ns, total_ns))

    def forget(self, before_ns: int, episodes_before_ns: int) -> None:
        for episodes in self.episodes.values():
            while episodes and episodes[0].first_ns < episodes_before_ns:
                episodes.popleft()
        while self._coverage and self._coverage[0].first_ns < before_ns:
            self._coverage.popleft()
        for samples in self._run_queue.values():
            while len(samples) > 2 and samples[0][0] < before_ns:
                samples.popleft()

    def judged_share(self) -> float:
        """Of the work on the critical path, the share that could be compared with peers'."""
        judged_ns = sum(part.judged_ns for part in self._coverage)
        return judged_ns / max(1, judged_ns + sum(part.unjudged_ns for part in self._coverage))

    def starved_shares(self) -> dict[int, float]:
        """For each rank, the share of time for which it could have run but had no core."""
        return {
            rank: max(0, samples[-1][1] - samples[0][1]) / max(1, samples[-1][0] - samples[0][0])
            for rank, samples in self._run_queue.items()
        }
