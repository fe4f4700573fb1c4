"""Intercepts c10d calls in the dispatcher, and writes their events into the ring."""
