"""Keeps the garbage collections of a hub with many ranks few and short, since they stop its readers too."""

import gc

from collexport.protocol.events import SECOND_NS

# Up to this many ranks, Python's own schedule does well. With more, each generation is large when it is due.
FEW_RANKS = 512
# Calls and collectives refer to each other, which leaves at most a few megabytes of garbage a second.
INTERVAL_NS = 15 * SECOND_NS
# What is alive is frozen anew when the number of ranks has changed by this share.
CHANGED_SHARE = 0.1


class GcSchedule:
    def __init__(self) -> None:
        self._ranks = self._frozen_ranks = self._collected_ns = 0

    def tick(self, ranks: int, now_ns: int) -> None:
        ranks = ranks if ranks > FEW_RANKS else 0
        is_steady, self._ranks = ranks == self._ranks, ranks
        gc.disable() if ranks else gc.enable()
        if is_steady and abs(ranks - self._frozen_ranks) > CHANGED_SHARE * self._frozen_ranks:
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._frozen_ranks, self._collected_ns = ranks, now_ns
        elif ranks and now_ns - self._collected_ns > INTERVAL_NS:
            gc.collect()
            self._collected_ns = now_ns
