"""Reads the dumps of PyTorch's Flight Recorder."""
