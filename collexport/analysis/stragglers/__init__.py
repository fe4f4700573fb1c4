"""Finds the ranks that slow a job down. `detector` runs `graph`, then `attribution`, then `detection`.

- A segment is a rank's own work between two waits. Its peers are the same work on other ranks.
- Its excess is how much longer it took than its peers. On the critical path, that becomes a delay.
- A delay's origin is a rank, or all ranks of a pipeline stage. Each origin's delays are summed into buckets.
- A what-if simulates the job without some delays. What that gains is their cost.
- A loss that repeats and stands out is a candidate, and a candidate that lasts is a finding.
"""
