"""Passes monitoring on to the processes that launchers and frameworks start."""
