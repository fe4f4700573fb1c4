"""Encodes and decodes the inputs of the analysis. A segment file is a gzip stream of such records."""

import gzip
import json
import struct
import zlib
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import BinaryIO

from collexport.analysis import inputs
from collexport.analysis.inputs import AnalysisInput, BatchReceived, RankAnnounced, Tick, UnsentBatch
from collexport.protocol import decoding, wire

Record = AnalysisInput | Tick

MAX_RECORD_BYTES = 256 * 2**20
_HEAD = struct.Struct("<cII")  # the kind, and the body's length and CRC-32
_KINDS = {
    BatchReceived: b"A",
    UnsentBatch: b"U",
    inputs.ProcessExited: b"E",
    inputs.RankReconnected: b"R",
    inputs.Note: b"N",
    Tick: b"P",
    inputs.SampledEvents: b"X",
    inputs.TimeSkipped: b"S",
    inputs.MismatchCandidate: b"D",
    RankAnnounced: b"I",
    inputs.RankReleased: b"L",
    inputs.EventsDropped: b"Q",
}
# Before version 5, an abridged batch had a kind of its own.
_TYPES = {kind: type for type, kind in _KINDS.items()} | {b"a": BatchReceived}
_WITH_BATCH = BatchReceived, RankAnnounced, UnsentBatch


class CutOff(Exception):
    """The segment ends in the middle of a record."""


def encode(record: Record) -> bytes:
    fields, kind = vars(record), _KINDS[type(record)]
    if isinstance(record, _WITH_BATCH):
        body = wire.encode_batch(**fields)
    elif isinstance(record, Tick):
        body = json.dumps({**fields, "now": record.now.timestamp(), "silent": list(record.silent)}).encode()
    else:
        body = json.dumps(fields, separators=(",", ":"), default=list).encode()
    return _HEAD.pack(kind, len(body), zlib.crc32(body)) + body


def read(file: BinaryIO) -> Iterator[Record]:
    """Raises CutOff after the last whole record, and ValueError where the segment is damaged."""
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as stream:
            while first := stream.read(1):
                kind, length, checksum = _HEAD.unpack(first + _read_exactly(stream, _HEAD.size - 1))
                if kind not in _TYPES or length > MAX_RECORD_BYTES:
                    raise ValueError("a record has no known kind or size")
                if zlib.crc32(body := _read_exactly(stream, length)) != checksum:
                    raise ValueError("a record fails its checksum")
                yield _decode(kind, body)
    except EOFError:
        # A hub that was killed, or still runs, has flushed the stream and not closed it.
        file.seek(max(0, file.seek(0, 2) - 4))
        if file.read() != b"\0\0\xff\xff":
            raise CutOff from None
    except (gzip.BadGzipFile, zlib.error, LookupError, TypeError, OverflowError) as error:
        raise ValueError(error) from error


def _read_exactly(stream: gzip.GzipFile, length: int) -> bytes:
    try:
        data = stream.read(length)
    except EOFError:
        raise CutOff from None
    if len(data) < length:
        raise CutOff
    return data


def _decode(kind: bytes, body: bytes) -> Record:
    type = _TYPES[kind]
    fields = decoding.decode_batch(body) if type in _WITH_BATCH else json.loads(body)
    if type is Tick:
        fields["now"] = datetime.fromtimestamp(fields["now"], timezone.utc)
    elif type is inputs.SampledEvents:
        fields.pop("sent_share", None)  # Before version 5, ranks could leave out time. `share` covers that.
    elif type is inputs.MismatchCandidate:  # Before version 5, each call was of one rank.
        fields["calls"] = [[[own] if isinstance(own, int) else own, *call] for own, *call in fields["calls"]]
    record: Record = type(**fields)
    return record
