"""Reads a timeline as a viewer would, and checks it against the Chrome trace format."""

import json
from collections import defaultdict
from itertools import pairwise

from collexport.export import perfetto
from collexport.export.perfetto import RANK_0_PID

JOB = -1


class Viewed:
    def __init__(self, text):
        trace, names, threads = json.loads(text), {}, defaultdict(list)
        self.about, self.slices = trace["otherData"], []
        for event in trace["traceEvents"]:
            assert isinstance(event["name"], str)
            assert event["name"]
            if event["ph"] == "M":
                names[event["name"], event["pid"], event.get("tid")] = event["args"]
                continue
            assert (event["ph"], event.get("dur", 0) > 0) in (("X", True), ("i", False))
            assert all(type(number) is int and number >= 0 for number in (event["ts"], event.get("dur", 0)))
            assert ("process_name", event["pid"], None) in names
            assert names["thread_name", event["pid"], event["tid"]] == {"name": event["cat"]}
            begin, end = event["ts"] / 1e6, (event["ts"] + event.get("dur", 0)) / 1e6
            self.slices.append(event | {"rank": event["pid"] - RANK_0_PID, "begin": begin, "end": end})
            threads[event["tid"]].append(self.slices[-1])
        for own in threads.values():
            assert all(a["end"] <= b["begin"] and a["pid"] == b["pid"] for a, b in pairwise(own))

    def on(self, track, rank=None):
        return [each for each in self.slices if each["cat"] == track and rank in (None, each["rank"])]

    def longest(self, track, rank=None):
        """Returns the name, the rank and the seconds."""
        found = max(self.on(track, rank), key=lambda each: each["end"] - each["begin"])
        return found["name"], found["rank"], found["end"] - found["begin"]


def text_of(watched, step=None):
    return "".join(perfetto.pieces(watched.timeline.view().excerpt(step), watched.last))


def viewed(watched, step=None):
    return Viewed(text_of(watched, step))
