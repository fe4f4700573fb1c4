"""Starts and stops the hub's process."""
