"""Finds the ends of steps in the rhythm of a rank's calls, for a job in which no rank counts its steps."""

import heapq
from collections import deque

from collexport.analysis.steps.history import StepHistory
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol.events import MILLISECOND_NS, StepEnd

# Like calls often come in a burst, one for each tensor. With less than this share of a step's work between
# them, they belong to one step. Whatever the steps are like, that much work is within these bounds.
BURST_SHARE = 0.1
BURST_NS = (MILLISECOND_NS, 20 * MILLISECOND_NS)
COMPARED_STEPS = 16


class Rhythm:
    def __init__(self, history: StepHistory) -> None:
        self._history = history
        self._step = self._mark = self._work_ns = 0
        self._works_ns = deque([0, 0], maxlen=COMPARED_STEPS)

    def add(self, segment: Segment, skipped_ns: int) -> None:
        """Some time before `skipped_ns` was left out. Its steps were like those before it."""
        is_marked, self._step = segment.step != self._step and segment.step_mark > 0, segment.step
        self._work_ns += segment.length_ns
        if not is_marked:
            return
        usual_ns = heapq.nlargest(2, self._works_ns)[-1]
        if self._work_ns < min(max(BURST_SHARE * usual_ns, BURST_NS[0]), BURST_NS[1]):
            return
        history, number = self._history, self._history.count
        has_skipped = number > 0 and skipped_ns > history.ends[-1].time_ns
        if segment.step_mark != self._mark or (has_skipped and not history.periods):
            history.restart()
        elif has_skipped:
            steps = (segment.end_ns - history.ends[-1].time_ns) / history.periods[-1].sums.step_ns
            number += max(0, round(steps) - 1)
        history.add(StepEnd(number, segment.end_ns))
        self._works_ns.append(self._work_ns)
        self._mark, self._work_ns = segment.step_mark, 0
