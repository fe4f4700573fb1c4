"""Finds how long a job's steps take and where that time goes, and what slows all its ranks alike.

- `history` cuts the run into periods of whole steps, and `accounting` splits each period's time into shares.
- A break is a step that is far longer than those around it, as one with an evaluation or a checkpoint is.
- A period's steady step time leaves out its breaks.
- `bottlenecks` and `slowdowns` judge the periods, and `analysis` puts it all together for the report.
"""
