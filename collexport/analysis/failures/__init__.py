"""Finds why a job has stopped moving: a hang, a mismatch or a lost rank."""
