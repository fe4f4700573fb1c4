"""How long one rank's transfers usually take, from the last member's arrival to the end."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median_high, median_low

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.protocol.events import SECOND_NS

# Transfers vary by less than this from one minute to the next on a link that is fine.
SLOW_RATIO = 2
# Where they have hardly varied in this many blocks, a smaller change is enough.
STEADY_SLOW_RATIO = 1.4
STEADY_BLOCKS = 8
# Small transfers feel a slow link less. They count from this on, while large ones have lately proved it.
ALSO_SLOW_RATIO = 1.2
PROOF_NS = 5 * SECOND_NS
# The usual time is the median of the latest blocks that were not slow. A block has this many
# transfers, and lasts this long.
BLOCK = 3
BLOCK_NS = SECOND_NS // 2
KEPT_BLOCKS = 64
MAX_CHANNELS = 256
SIZES_PER_DOUBLING = 4


@dataclass(slots=True)
class _Channel:
    block_began_ns: int
    block: deque[int] = field(default_factory=lambda: deque(maxlen=4 * BLOCK))
    blocks: deque[int] = field(default_factory=lambda: deque(maxlen=KEPT_BLOCKS))
    usual_ns: int | None = None
    is_slow: bool = False
    is_proof: bool = False  # slow beyond doubt


def _slow_ratio(channel: _Channel) -> float:
    if len(channel.blocks) < STEADY_BLOCKS:
        return SLOW_RATIO
    spread = max(channel.blocks) / max(1, min(channel.blocks))
    return min(SLOW_RATIO, max(STEADY_SLOW_RATIO, spread))


class Transfers:
    def __init__(self) -> None:
        self._channels: OrderedDict[tuple[Hashable, ...], _Channel] = OrderedDict()

    def usual_if_slow(self, call: RankCall, nbytes: int, transfer_ns: int) -> int | None:
        """Note a transfer. If those like it have become slow, return what they used to take."""
        size = int(SIZES_PER_DOUBLING * math.log2(nbytes + 1))
        key = (call.group.key, call.start.peer, call.start.operation, size)
        channel = self._channels.get(key) or self._channels.setdefault(key, _Channel(call.start_ns))
        self._channels.move_to_end(key)
        if len(self._channels) > MAX_CHANNELS:
            self._channels.popitem(last=False)

        channel.block.append(transfer_ns)
        if len(channel.block) >= BLOCK and call.start_ns - channel.block_began_ns >= BLOCK_NS:
            typical_ns = median_low(channel.block)
            # Clocks are compared here, so their error could pass for a change.
            ratio = (typical_ns - 2 * call.uncertainty_ns) / (channel.usual_ns or math.inf)
            channel.is_proof = ratio > _slow_ratio(channel)
            channel.is_slow = channel.is_proof or (ratio > ALSO_SLOW_RATIO and self._has_proof(call))
            if not channel.is_slow:
                channel.blocks.append(typical_ns)
                channel.usual_ns = median_high(channel.blocks)
            channel.block.clear()
            channel.block_began_ns = call.start_ns
        return channel.usual_ns if channel.is_slow else None

    def _has_proof(self, call: RankCall) -> bool:
        """Whether other transfers over the same links are slow."""
        links = (call.group.key, call.start.peer)
        return any(
            channel.is_proof and call.start_ns - channel.block_began_ns < PROOF_NS
            for key, channel in self._channels.items()
            if key[:2] == links
        )
