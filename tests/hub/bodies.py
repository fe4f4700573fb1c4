"""Requests as bytes, written without our encoder, so that they can be wrong in any way."""

import copy
import json
import struct

from collexport.protocol.events import BLOCKING, END, NO_BACKWARD, NO_PEER, SECOND_NS, START, Event, Operation

NOW_NS = 1000 * SECOND_NS
# Every record is filled in. Some lack their last fields, as in a recording of the first format.
_HEADER = json.loads("""{
  "sent_ns": 1000000000000, "echo": [999500000000, 999500000000], "logged": "",
  "batch": {
    "job": {"name": "old", "launch": "launch", "attempt": 0, "world_size": 2, "window_seconds": 60.0,
            "min_lost_fraction": 0.05, "hang_after_seconds": 60.0},
    "source": {"rank": 0, "member": "old-0", "node": "node-a", "host": "pod-0", "pid": 4711, "clock": "clock",
               "capture": "python", "origin": 0, "memory": "m", "is_node_given": false, "network": "n",
               "agent_pid": 4700},
    "until_ns": 1000000000000, "position": 0, "columns": null,
    "groups": [[1, "key/1", "world", [0, 1], 0]],
    "descriptions": [[0, "ALLREDUCE", ["float32"], [[4, 4]], "cpu", "SUM", null, null, "MainThread",
                      "train.py:9 in step", 1800.0]],
    "pauses": [[999600000000, 999700000000, 2, "train.py:88 in log_step"]],
    "dropped": 0, "gc_collections": [9, 2, 1], "gc_pause_ns": [90, 20, 100000000], "gc_threshold": 700,
    "gc_planned_every": null, "run_queue_ns": 5,
    "samples": [[999500000000, 1000000000000, true, 5, 5, 5, "data_loading", "train.py:7 in load", "logger",
                 "train.py:20 in summarise", 0.5, true, 100000000, 5, "running", [1, 4096], 0.5]],
    "steps": [[0, 999600000000], [1, 999900000000]], "worker_starts": [999700000000],
    "native_run_queue_ns": 0, "expects_wait": false,
    "choices": [["gloo", "eth0", "192.0.2.1", ["192.0.2.0/24"], null, "", ""]],
    "is_connecting": false,
    "stack": ["MainThread", ["train.py:9 in step"], "train.py:9 in step", null, false, 5, false, false, false,
              ["ValueError: bad", "train.py:5 in load"], [["logger", ["train.py:20 in summarise"]]]],
    "farewell": null
  }
}""")


def header(**batch):
    """Return a valid header, with these fields of the batch changed. An object is merged."""
    made = copy.deepcopy(_HEADER)
    for name, value in batch.items():
        made["batch"][name] = made["batch"].get(name, {}) | value if isinstance(value, dict) else value
    return made


def call(number=0, time_ns=NOW_NS - 2000, **fields):
    """The events of one all-reduce."""
    kind = (int(Operation.ALLREDUCE), 1, 0, 64, NO_PEER, 0, number)
    start = Event(START, time_ns, BLOCKING, NO_BACKWARD, number, *kind, 9, 2, 1)._replace(**fields)
    return [start, start._replace(phase=END, time_ns=time_ns + 1000)]


def body(header, events=()):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    numbers = [number for column in zip(*events, strict=True) for number in column]
    return struct.pack(f"<I{len(text)}s{len(numbers)}q", len(text), text, *numbers)
