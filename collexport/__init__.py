"""Says which rank holds up a distributed PyTorch job, why, and what that costs.

Importing this package starts nothing, and loads neither torch nor any server library.
"""

from collexport import hooks
from collexport.gc_schedule import PlannedGc, planned_gc
from collexport.probe.lifecycle import disable, enable, on_finding, status
from collexport.probe.same_node import same_node
from collexport.probe.steps import step
from collexport.probe.user_annotations import expect_wait, name_group
from collexport.report import Finding, RankInfo, Report
from collexport.version import __version__ as __version__

__all__ = [
    "Finding",
    "PlannedGc",
    "RankInfo",
    "Report",
    "disable",
    "enable",
    "expect_wait",
    "hooks",
    "name_group",
    "on_finding",
    "planned_gc",
    "same_node",
    "status",
    "step",
]
