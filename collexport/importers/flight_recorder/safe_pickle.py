"""Loads a pickle that holds only plain data."""

import io
import pickle
import pickletools
import re
from typing import Any, NoReturn

# Numbers, strings, tuples, lists and dicts need only these opcodes. None of them can name or call anything.
_ALLOWED = re.compile(
    r"PROTO|FRAME|STOP|MARK|NONE|NEW(TRUE|FALSE)|BININT[12]?|LONG1|BINFLOAT|(SHORT_)?BIN(UNICODE|BYTES)"
    r"|EMPTY_(LIST|DICT|TUPLE)|APPENDS?|SETITEMS?|TUPLE[123]?|(LONG_)?BIN(PUT|GET)|MEMOIZE"
)
_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
# This has the size of each allowed opcode's argument. It is negative if the argument begins with its size.
_SIZES = {
    ord(op.code): op.arg.n if op.arg else 0 for op in pickletools.opcodes if _ALLOWED.fullmatch(op.name)
}
_STOP, _LONG_BINPUT = pickle.STOP[0], pickle.LONG_BINPUT[0]


class _NoGlobals(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def loads(data: bytes) -> Any:
    """Raises EOFError if the pickle is cut off, and ValueError for anything else."""
    _check(data)
    try:
        return _NoGlobals(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"a damaged pickle: {error}") from error


def _check(data: bytes) -> None:
    """The unpickler allocates whatever a size or an index in the data asks for, so we go through it first."""
    at, end = 0, len(data)
    while at < end:
        opcode = data[at]
        at += 1
        if (size := _SIZES.get(opcode)) is None:
            if opcode in _NAMES:
                raise ValueError(
                    f"a pickle with more than plain data ({_NAMES[opcode]}), which is never loaded"
                )
            raise ValueError("a damaged pickle")
        if opcode == _STOP:
            return
        if size < 0:
            width = 1 if size == pickletools.TAKEN_FROM_ARGUMENT1 else 4
            size = width + int.from_bytes(data[at : at + width], "little")
        elif opcode == _LONG_BINPUT and int.from_bytes(data[at : at + size], "little") > end:
            raise ValueError("a damaged pickle")
        at += size
    raise EOFError
