"""Finds the ranks that slow a job down: `graph`, then `attribution`, then `detection`."""
