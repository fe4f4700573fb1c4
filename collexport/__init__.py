"""Says which rank holds up a distributed PyTorch job, why, and what that costs.

Importing this package starts nothing, and loads neither torch nor any server library.
"""

from collexport.probe.monitor import disable, enable, status
from collexport.report import Finding, RankInfo, Report

__version__ = "0.1.0"
__all__ = ["Finding", "RankInfo", "Report", "disable", "enable", "status"]
