"""Encodes a large job's `Report.ranks`, which is kept apart from the report and renewed more seldom."""

import base64
import json
import zlib
from collections.abc import Iterator, Sequence

from collexport.report import RankInfo

# Up to this size the table stays in the report.
MAX_INLINE_RANKS = 128
# JSON holds the GIL, so a table is written and read in pieces. So many rows take half a millisecond.
ROWS_AT_ONCE = 128
MAX_BYTES = 64 * 2**20


def to_json(ranks: Sequence[RankInfo]) -> bytes:
    return b"[%b]" % b",".join(piece[1:-1] for piece in _pieces(ranks))


def pack(ranks: Sequence[RankInfo]) -> str:
    return base64.b64encode(zlib.compress(b"\n".join(_pieces(ranks)), 1)).decode()


def unpack(packed: str) -> Iterator[list[dict[str, object]]]:
    """Return the rows in chunks, between which the caller can release the GIL. Raises ValueError."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_BYTES)
    except zlib.error as error:
        raise ValueError(error) from None
    return map(json.loads, text.split(b"\n"))


def _pieces(ranks: Sequence[RankInfo]) -> Iterator[bytes]:
    for first in range(0, len(ranks), ROWS_AT_ONCE):
        rows = list(map(vars, ranks[first : first + ROWS_AT_ONCE]))
        yield json.dumps(rows, separators=(",", ":")).encode()
