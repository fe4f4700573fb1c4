"""Defines the sums to which events are reduced, and how they merge on their way from the nodes to the hub.

A table is a NumPy array with a row for each field and a column for each record.
"""
