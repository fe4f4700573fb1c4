"""Packs a large job's `Report.ranks`, which is sent separately and seldom, as it would fill each reply."""

import base64
import json
import zlib
from collections.abc import Iterator, Sequence

from collexport.report import RankInfo

# Up to this size the table stays in the report. So many rows are read in half a millisecond.
ROWS_AT_ONCE = 128
MAX_BYTES = 64 * 2**20


def pack(ranks: Sequence[RankInfo]) -> str:
    rows = [vars(rank) for rank in ranks]
    lines = (json.dumps(rows[first : first + ROWS_AT_ONCE]) for first in range(0, len(rows), ROWS_AT_ONCE))
    return base64.b64encode(zlib.compress("\n".join(lines).encode(), 1)).decode()


def unpack(packed: str) -> Iterator[list[dict[str, object]]]:
    """Return the rows in chunks, between which the caller can release the GIL. Raises ValueError."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_BYTES)
    except zlib.error as error:
        raise ValueError(error) from None
    return map(json.loads, text.split(b"\n"))
