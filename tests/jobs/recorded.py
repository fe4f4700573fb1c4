"""Lets a job see the events that its own probe sends."""

from collexport.probe import lifecycle
from collexport.probe.transport import batcher
from collexport.protocol.events import END, START, Operation

events = []
_take = batcher.Batcher.take


def _take_and_keep(self, *arguments):
    batch = _take(self, *arguments)
    events.extend(batch.events())
    return batch


batcher.Batcher.take = _take_and_keep


def calls():
    """Stops the probe, and returns each call's START and END. Every call must have exactly one of each."""
    sender = lifecycle._monitor.senders[-1]
    lifecycle.disable()
    assert sender.join(100)
    starts, ends = ([event for event in events if event.phase == phase] for phase in (START, END))
    assert sorted(event.call for event in starts) == sorted(event.call for event in ends)
    by_call = {event.call: event for event in ends}
    return [(event, by_call[event.call]) for event in starts]


def name(event):
    return Operation(event.operation).name
