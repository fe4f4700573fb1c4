"""Works from the agents' sums, and fetches the events that the analysis needs.

- The hub tracks a few ranks: it gets each of their batches, abridged. That is enough to judge hangs.
- It follows some of those: it fetches all their events, period by period, for the search for stragglers.
- For one period, it also fetches any rank that has held a fetched one up.
"""
