"""Holds what alerts and the dashboard say about a finding, of which Prometheus knows only the labels."""

from typing import NamedTuple


class Advice(NamedTuple):
    why: str
    remedy: str


# For these kinds the cause decides what to do; for the others, the kind itself.
KINDS_WITH_CAUSE = ("straggler", "rotating", "bottleneck")

BY_CAUSE = {
    "gc": Advice(
        "garbage collection", "Collect on all ranks at the same step, with collexport.planned_gc()."
    ),
    "data_loading": Advice("slow data loading", "Use more workers and prefetching; check the storage."),
    "checkpoint": Advice("saving checkpoints", "Save less often, or asynchronously."),
    "compiling": Advice("recompiling", "Find the failing guard with TORCH_LOGS=recompiles."),
    "cpu_starved": Advice("no free core", "Look for other load or a CPU limit on the node."),
    "gil_contention": Advice("another thread holds the GIL", "Move that thread's work to a process."),
    "blocked": Advice("sleep, I/O or a lock", "Take the wait out of the step; the hub's page has the line."),
    "compute": Advice("more compute than its peers", "Spread the work; if it is equal, look for throttling."),
    "hardware": Advice("a fault of its GPU", "Drain the node; the hub's page says what is wrong."),
    "unknown": Advice("an unknown cause", "Profile the rank with py-spy; the hub's page has its pid."),
}
BY_KIND = {
    "slow_transfer": Advice("a slow link", "Check the links' error counters, speed and other traffic."),
    "slowdown": Advice(
        "steps have become slower", "See on the hub's page since when, and which share has grown."
    ),
    "hang": Advice("the job hangs", "Read the stack on the hub's page, then restart the job."),
    "mismatch": Advice("a mismatched collective", "Stop the job, and make all ranks issue the same call."),
    "rank_lost": Advice("the rank died", "Read that rank's error and its node's kernel log, then restart."),
    "network_config": Advice("wrong network settings", "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."),
}
