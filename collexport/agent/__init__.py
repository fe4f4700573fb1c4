"""Runs once on each node: it posts its ranks' batches, and adds what can be seen of them from outside."""
