"""Keeps a node's events, reduces them to sums, and gives the hub those events that it asks for.

This package needs NumPy, so the agent loads it only once the hub has asked for sums.
"""
