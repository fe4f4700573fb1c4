"""Parses JSON from another process, so that all text in it is valid Unicode."""

import json
from typing import Any


def parse_json(text: bytes, max_length: int | None = None) -> Any:
    """Cut off each string after `max_length` characters. Raises ValueError if `text` is no JSON."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(name): clean(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        if isinstance(value, str):
            # A name that is not valid UTF-8 comes with lone surrogates, which no output could encode.
            return value.encode(errors="backslashreplace").decode()[:max_length]
        return value

    try:
        return clean(json.loads(text))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
