"""Makes records of parsed JSON, by their annotations. What a later release has added to one is passed over.

A dataclass is an object in JSON, and a NamedTuple is an array.

Reads what a rank has written, so that every name in it is valid Unicode.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed")


def parse_json(text: bytes) -> Any:
    """A name that is not valid UTF-8 comes with lone surrogates, which no output could encode."""
    value = json.loads(text)
    return _with_surrogates_escaped(value) if _SURROGATE.search(text) else value


def _with_surrogates_escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_surrogates_escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_surrogates_escaped, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


# Takes a parsed value. Raises ValueError, which says where it does not fit.
Reader = Callable[[Any], Any]

_LEAST, _MOST = -(2**63), 2**63 - 1


def reader(kind: Any, longest: int | None = None) -> Reader:
    """Text is cut off after `longest` characters."""
    return _made(kind, longest)


@cache
def _made(kind: Any, longest: int | None) -> Reader:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and len(parts) == 2 and parts[1] is NoneType:
        return _optional(parts[0], reader(parts[0], longest))
    if origin is Literal:
        return lambda value: value if value in parts else _refuse(value, " or ".join(map(str, parts)))
    if origin in (list, Sequence) or (origin is tuple and parts[-1] is ...):
        return _numbers if parts[0] is int else _list(reader(parts[0], longest))
    if origin is tuple:
        return _row(
            {f"item {i}": reader(part, longest) for i, part in enumerate(parts)}, _exactly(len(parts))
        )
    if origin in (dict, Mapping):
        return lambda value: value if type(value) is dict else _refuse(value, "an object")
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = {name: reader(hint, longest) for name, hint in get_type_hints(kind).items()}
        return _row(fields, kind) if hasattr(kind, "_fields") else _object(fields, kind)
    return {int: _whole, float: _real, bool: _switch, str: _text(longest)}.get(kind, lambda value: value)


def _refuse(value: object, wanted: str) -> Any:
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else ascii(value)[:40]
    raise ValueError(f"{shown} is not {wanted}")


def _whole(value: Any) -> Any:
    return value if type(value) is int and _LEAST <= value <= _MOST else _refuse(value, "a 64-bit integer")


def _real(value: Any) -> Any:
    if type(value) is int:
        return _whole(value)
    return value if type(value) is float and math.isfinite(value) else _refuse(value, "a finite number")


def _switch(value: Any) -> Any:
    return value if type(value) is bool else _refuse(value, "true or false")


def _text(longest: int | None) -> Reader:
    def read(value: Any) -> Any:
        if type(value) is not str:
            _refuse(value, "text")
        # A name that is not valid UTF-8 comes with lone surrogates, which no output could encode.
        return (value if value.isascii() else value.encode(errors="backslashreplace").decode())[:longest]

    return read


def _optional(kind: Any, read: Reader) -> Reader:
    if get_origin(kind) is Literal:  # a later release may know more words
        words = get_args(kind)
        return lambda value: value if value in words else None
    return lambda value: None if value is None else read(value)


def _list(read: Reader) -> Reader:
    return lambda value: list(map(read, value)) if type(value) is list else _refuse(value, "an array")


def _numbers(value: Any) -> Any:
    """A group may list thousands of ranks, so this runs no Python code for each."""
    if type(value) is list and {*map(type, value)} == {int} and min(value) >= _LEAST and max(value) <= _MOST:
        return value
    return _list(_whole)(value)


def _exactly(length: int) -> Callable[..., Any]:
    return lambda *items: items if len(items) == length else _refuse(len(items), f"the length {length}")


def _row(fields: Mapping[str, Reader], make: Any) -> Reader:
    names, readers = list(fields), list(fields.values())

    def read(value: Any) -> Any:
        if type(value) is not list:
            _refuse(value, "an array")
        items = []
        try:
            for read_item, item in zip(readers, value, strict=False):
                items.append(read_item(item))
            return make(*items)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{names[len(items)]}: {error}") from None

    return read


def _object(fields: Mapping[str, Reader], make: Any) -> Reader:
    def read(value: Any) -> Any:
        if type(value) is not dict:
            _refuse(value, "an object")
        items = {}
        try:
            for name, item in value.items():
                if name in fields:
                    items[name] = fields[name](item)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        try:
            return make(**items)
        except TypeError as error:  # a field is missing
            raise ValueError(error) from None

    return read
