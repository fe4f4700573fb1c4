"""What the search for stragglers needs to see, where it cannot be shown everything."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Focus(NamedTuple):
    suspects: Sequence[int]  # the worst first
    watched: Collection[int]  # those that are sampled densely
    settled_ns: int  # it is done with all that ended before
    patience_ns: int  # the critical path may take this long to settle
    slice_ns: int  # it needs this long without a break
