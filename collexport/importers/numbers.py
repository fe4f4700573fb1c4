"""Numbers as people and spreadsheets write them."""

import math
import re
from typing import Literal

Mark = Literal[".", ","]

NOTHING = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
_SPACES = "'\u2019 \u00a0\u202f"
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def parse(text: str, mark: Mark) -> float:
    """Raises ValueError unless it is a finite number with this decimal mark."""
    if mark == "," and "." in text and not _GROUPED[mark].fullmatch(text.strip()):
        raise ValueError(text)
    try:
        number = float(text if mark == "." else text.replace(".", "").replace(",", "."))
    except ValueError:
        if not _GROUPED[mark].fullmatch(text.strip()):
            raise
        number = float(re.sub(rf"[^-\d{mark}]", "", text).replace(",", "."))
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def marks_of(text: str) -> list[Mark]:
    """The decimal marks with which it is a number. `1.234` has both, `0.234` and `1,234.5` only one."""
    marks: list[Mark] = [".", ","]
    for mark in marks[:]:
        try:
            parse(text, mark)
        except ValueError:
            marks.remove(mark)
    return marks
