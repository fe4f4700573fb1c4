"""Encodes and decodes the inputs of the analysis. A segment file is a gzip stream of such records."""

import gzip
import json
import struct
import zlib
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import BinaryIO

from collexport.analysis import inputs
from collexport.analysis.inputs import AnalysisInput, BatchReceived, BatchSummary, Tick, UnsentBatch
from collexport.protocol import decoding, wire
from collexport.protocol.events import Batch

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
}
_SUMMARY_KIND = b"a"
_TYPES = {kind: type for type, kind in _KINDS.items()} | {_SUMMARY_KIND: BatchReceived}


class CutOff(Exception):
    """The segment ends in the middle of a record."""


def encode(record: Record) -> bytes:
    fields, kind = vars(record), _KINDS[type(record)]
    if isinstance(record, BatchReceived | UnsentBatch):
        body = wire.encode_batch(**fields)
        kind = _SUMMARY_KIND if isinstance(record.batch, BatchSummary) else kind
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
    batch_type = BatchSummary if kind == _SUMMARY_KIND else Batch
    has_batch = type in (BatchReceived, UnsentBatch)
    fields = decoding.decode_batch(body, batch_type) if has_batch else json.loads(body)
    if type is Tick:
        fields["now"] = datetime.fromtimestamp(fields["now"], timezone.utc)
    record: Record = type(**fields)
    return record
