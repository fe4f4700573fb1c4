"""Formats the differences between two runs for the terminal."""

from collections.abc import Sequence

from collexport.analysis.comparison import Difference, Value
from collexport.export.text import aligned, printable, size

MAX_NAMES = 4
_HEADINGS = {"changed": "Changed", "no_difference": "No difference", "unknown": "Not known"}
_SUFFIXES = {"share": ", in a step", "bytes_per_step": ", bytes a step", "bus_bandwidth": ", bus bandwidth"}


def headline(differences: Sequence[Difference]) -> str:
    """Breaks scatter the step time, so a change may show only without them."""
    times = sorted((each for each in differences if each.topic == "step_time"), key=lambda each: each.name)
    step = next((each for each in times if each.verdict == "changed"), times[0])
    if not (isinstance(step.before, float) and isinstance(step.after, float)):
        return "The step times cannot be compared, since a run has no steps."
    values = f"from {_time(step.before)} to {_time(step.after)}"
    if step.verdict == "unknown":
        return f"The step time went {values}, but a run is too short or too uneven to tell that from noise."
    if step.verdict == "no_difference":
        return f"There is no difference in the step time: it went {values}, which is within the runs' noise."
    change = step.after / step.before - 1
    text = f"The {step.name} is {abs(change):.0%} {'longer' if change > 0 else 'shorter'}: it went {values}."
    shares = (each for each in differences if each.topic == "share" and each.verdict == "changed")
    share = next((each for each in shares if _change(each) * change > 0), None)
    return text + (f" The largest change is in {share.name.replace('_', ' ')}." if share else "")


def table(differences: Sequence[Difference]) -> list[str]:
    """Returns a section for each verdict. The columns of all sections are aligned."""
    step = next(each for each in differences if each.name == "step time")
    rows: list[Sequence[str]] = []
    for verdict, heading in _HEADINGS.items():
        if own := [_row(each, step) for each in differences if each.verdict == verdict]:
            rows += [("",) * 5, (heading, "before", "after", "change", "noise"), *own]
    return aligned([[printable(cell) for cell in row] for row in rows])


def _row(each: Difference, step: Difference) -> Sequence[str]:
    before, after, change = each.before, each.after, ""
    if isinstance(before, list) and isinstance(after, list) and each.topic == "nodes" and before != after:
        change = f"{len(set(before) & set(after))} in common"
        before, after = (sorted(a, key=set(b).__contains__) for a, b in ((before, after), (after, before)))
    elif each.verdict == "changed" and each.noise is not None:
        change = f"{'+' if _change(each) > 0 else '-'}{_amount(each, abs(_change(each)))}"
    values = [_value(each, value, whole) for value, whole in ((before, step.before), (after, step.after))]
    noise = "" if each.noise is None else _amount(each, each.noise)
    return f"  {each.name}{_SUFFIXES.get(each.topic, '')}", *values, change, noise


def _change(each: Difference) -> float:
    return each.after - each.before if isinstance(each.after, float) and isinstance(each.before, float) else 0


def _value(each: Difference, value: Value, step_seconds: Value) -> str:
    if value is None:
        return "none" if each.topic == "finding" else "-"
    if isinstance(value, list):
        more = len(value) - MAX_NAMES
        return ", ".join(value[:MAX_NAMES]) + f" and {more} more" * (more > 0)
    if each.topic == "share" and isinstance(step_seconds, float):
        return f"{_time(value)} ({value / step_seconds:.0%})"
    return _amount(each, value)


def _amount(each: Difference, value: float) -> str:
    match each.topic:
        case "step_time" | "share":
            return _time(value)
        case "bytes_per_step":
            return size(value)
        case "bus_bandwidth":
            return f"{size(value)}/s"
        case "finding":
            return f"costs {value:.0%}" if value else "found"
    return f"{value:,}"


def _time(seconds: float) -> str:
    """This has more digits than `text.duration`, so that a change of a few percent shows."""
    return f"{1000 * seconds:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
