"""Decodes batches for the hub and for recordings. It uses pydantic, so no training process may import it."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from collexport.protocol.events import Batch, Event, unpack_ranks
from collexport.protocol.wire import LENGTH_PREFIX, MAX_TEXT_LENGTH, Request, header_bytes, parse_json

# The records cannot carry pydantic's annotations, so these constraints are added to their schema, by type.
_CONSTRAINTS: dict[Any, dict[str, Any]] = {
    "int": {"ge": -(2**63), "le": 2**63 - 1},
    "float": {"allow_inf_nan": False},
    "str": {"max_length": MAX_TEXT_LENGTH},
    "list": {"fail_fast": True},
}
# What a value should have been, by the type of pydantic's error.
_EXPECTED = {
    **dict.fromkeys(["int_type", "greater_than_equal", "less_than_equal"], "a 64-bit integer"),
    **dict.fromkeys(["float_type", "finite_number"], "a finite number"),
    "string_type": "text",
    "bool_type": "true or false",
}
# pydantic lists either all errors or none, and millions of them would fill the memory.
MAX_LISTED_ERRORS = 1000


def decode_request(body: bytes) -> Request:
    """Raises ValueError, which says what is wrong and where, if `body` is no request."""
    header, events = _split(body)
    request: Request = validate(Request, header)
    return replace(request, batch=_with_events(request.batch, events))


def decode_batch(body: bytes) -> dict[str, Any]:
    """Return the arguments that `wire.encode_batch` was given. A field that is missing takes its default."""
    header, events = _split(body)
    fields = json.loads(header)
    return {**fields, "batch": _with_events(validate(Batch, json.dumps(fields["batch"]).encode()), events)}


def _split(body: bytes) -> tuple[bytes, memoryview]:
    end = LENGTH_PREFIX.size + header_bytes(body)
    if end > len(body):
        raise ValueError("it ends within its header")
    return body[LENGTH_PREFIX.size : end], memoryview(body)[end:]


def _with_events(batch: Batch, events: memoryview) -> Batch:
    if not 0 <= batch.source.rank < batch.job.world_size:
        raise ValueError("the rank is outside the job")
    columns = [array("q") for _ in Event._fields]
    if len(events) % (len(columns) * columns[0].itemsize):
        raise ValueError("the columns differ in length")
    size = len(events) // len(columns)
    for i, column in enumerate(columns):
        column.frombytes(events[i * size : (i + 1) * size])
    if batch.places is not None and len(batch.places) != len(columns[0]):
        raise ValueError("its events and their places differ in number")
    groups = [group._replace(ranks=unpack_ranks(group.ranks)) for group in batch.groups]
    return replace(batch, columns=columns, groups=groups)


def validate(record: type, text: bytes, is_cleaned: bool = False) -> Any:
    """Return the record that this JSON holds. Raises ValueError."""
    try:
        return _validator(record).validate_json(text, strict=True)
    except ValidationError as error:
        if is_cleaned:
            raise ValueError(_describe(record, error)) from None
    # Overlong text and invalid Unicode are repaired, not refused. That is slow, so it is only the second try.
    return validate(record, json.dumps(parse_json(text, MAX_TEXT_LENGTH)).encode(), is_cleaned=True)


@cache
def _validator(record: type) -> SchemaValidator:
    return SchemaValidator(_constrain(TypeAdapter(record).core_schema))


def _constrain(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_constrain, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("name") == "columns":  # they follow the header, which has null in their place
        return schema | {"schema": {"type": "any"}}
    return {key: _constrain(part) for key, part in schema.items()} | _CONSTRAINTS.get(schema.get("type"), {})


def _describe(record: type, error: ValidationError) -> str:
    if error.error_count() > MAX_LISTED_ERRORS:
        return f"{error.error_count():,} values do not fit"
    first = error.errors()[0]
    if record is Request and first["loc"] in [(), ("batch",)] and first["type"] != "json_invalid":
        return "its header has no batch"
    value, expected = first["input"], _EXPECTED.get(first["type"]) or first.get("ctx", {}).get("expected")
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else ascii(value)[:40]
    problem = f"{shown} is not {expected}" if expected else first["msg"]
    return ": ".join([*_field_names(record, first["loc"]), problem])


def _field_names(kind: Any, location: Sequence[int | str]) -> Iterator[str]:
    """Name the fields on the way to an error. pydantic gives those of a NamedTuple only by their index."""
    for step in location:
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        if is_dataclass(kind) or hasattr(kind, "_fields"):
            hints = get_type_hints(kind)
            name = dict(enumerate(hints)).get(step, f"item {step}") if isinstance(step, int) else step
            yield name
            kind = hints.get(name)
        else:
            kind = next(iter(get_args(kind)), None)
