"""Takes the agents' sums, merges them for the hub, and hands the hub's orders back."""
