"""Reads the traces that torch.profiler has written on the ranks of a job."""
