"""Turns events into a graph of who waited for whom, and finds its critical path."""
