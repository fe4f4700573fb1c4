"""Jobs that have stopped moving: hangs, mismatches and deaths."""
