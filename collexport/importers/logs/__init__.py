"""Reads the timeouts, tracebacks and exits in the logs of a job."""
