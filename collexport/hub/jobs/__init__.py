"""The state that the hub keeps for each job."""
