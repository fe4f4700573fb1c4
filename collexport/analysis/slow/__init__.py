"""Jobs that move, but too slowly: the critical path, and who is to blame for it."""
