"""Measures what a rank does between its calls: garbage collections, CPU time and stacks."""
