"""Loads and validates one rank's Flight Recorder dump, which is a pickle or JSON."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from collexport.importers.flight_recorder import safe_pickle
from collexport.importers.profiler.json_stream import is_trace
from collexport.importers.trace import MAX_RANKS, Frame, call_site
from collexport.reader_types import UnreadableInput

MAX_BYTES = 128 * 2**20
MAX_MAJOR_VERSION = 2
WORLD = "default_pg"  # the description of the group of all ranks

Count = Annotated[int, Field(ge=-1, lt=2**63)]
Rank = Annotated[int, Field(ge=0, lt=MAX_RANKS)]


class NewerFormat(UnreadableInput):
    """This ends the whole import, whereas a damaged dump is only left out."""


class DumpEntry(BaseModel):
    record_id: Count = 0
    process_group: tuple[str, str]  # the group's name and description
    pg_id: int | None = None  # the group's number on this rank
    collective_seq_id: Count = Field(validation_alias=AliasChoices("collective_seq_id", "seq_id"))
    p2p_seq_id: Count = 0
    is_p2p: bool = False
    profiling_name: str
    time_created_ns: Count = 0
    time_discovered_completed_ns: Count | None = None
    timeout_ms: Count = 0
    state: str = "scheduled"
    retired: bool = False
    thread_name: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_sizes: list[list[int]] = []
    frames: list[Any] = []  # innermost first

    @property
    def is_batched(self) -> bool:
        """A message counts as batched if `batch_isend_irecv` is in its stack, or if it has no stack."""
        names = [frame.get("name") for frame in self.frames if isinstance(frame, dict)]
        return not names or "batch_isend_irecv" in names

    @property
    def site(self) -> str | None:
        frames = (frame for frame in self.frames if isinstance(frame, dict))
        return call_site(
            Frame(*(str(frame.get(key)) for key in ("filename", "line", "name"))) for frame in frames
        )


class GroupConfig(BaseModel):
    desc: str = ""
    ranks: Annotated[list[Rank], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)]


class GroupStatus(BaseModel):
    last_enqueued_collective: Count = -1
    last_completed_collective: Count = -1


class Dump(BaseModel):
    version: str
    pg_config: dict[str, GroupConfig] = {}  # by name
    pg_status: dict[int, GroupStatus] = {}  # by the number on this rank
    entries: list[DumpEntry] = []


def is_dump(path: Path) -> bool:
    """Checks the file's first bytes. torch sorts its keys in JSON, so no single key is sure to be early."""
    head = b""
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
    keys = (b"pg_config", b"pg_status", b"collective_seq_id", b"entries", b"nccl_comm_state")
    has_keys = head[:1] in (b"\x80", b"{") and any(key in head for key in keys)
    return has_keys and not is_trace(head.decode(errors="replace"))  # which has `pg_config` too


def load(path: Path) -> Dump:
    """Raises UnreadableInput with a phrase that the caller puts after the file's name."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UnreadableInput(f"is larger than the limit of {MAX_BYTES >> 20} MiB")
    if not size:
        raise UnreadableInput("is empty")
    data = path.read_bytes()
    try:
        content = safe_pickle.loads(data) if data[0] == 0x80 else json.loads(data)
    except EOFError:
        raise UnreadableInput("is cut off") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise UnreadableInput("is cut off, damaged, or neither a pickle nor JSON") from None
    except ValueError as error:
        raise UnreadableInput(f"is {error}") from None

    if not isinstance(content, dict) or not content.keys() & {"entries", "pg_config", "pg_status"}:
        raise UnreadableInput("is no Flight Recorder dump")
    major = content["version"].partition(".")[0] if isinstance(content.get("version"), str) else ""
    if major.isdecimal() and int(major[:9]) > MAX_MAJOR_VERSION:
        raise NewerFormat(
            f"is in dump format {major[:9]}, and this collexport reads up to {MAX_MAJOR_VERSION}"
        )
    try:
        return Dump.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise UnreadableInput(f"is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from None
