from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.protocol.events import GAP, START, Batch, Event
from collexport.protocol.time_sampling import TAIL, TimeSlices


@settings(deadline=None, derandomize=True)
@given(st.integers(0, 400), st.integers(-99, 99), st.integers(1, 50), st.integers(0, 90))
def test_a_cut_batch_has_the_slices_and_the_tail_and_a_gap_for_each_hole(count, begin, length, rest):
    events = [Event(START, time, *[time] * 13) for time in range(count)]
    columns = list(zip(*events, strict=True)) or [()] * 15
    whole = Batch(job=None, source=None, until_ns=count, position=1000, columns=columns)
    cut = TimeSlices(begin, length, length + rest).cut(whole)

    expected = []
    for event in events:
        if (event.time_ns - begin) % (length + rest) < length or event.time_ns >= count - TAIL:
            expected.append(event)
        elif not expected or expected[-1].phase != GAP:
            expected.append(Event(GAP, event.time_ns, *[0] * 13))
    assert list(cut.events()) == expected
    assert cut.end_position == whole.end_position
