"""Works out how much delay each rank on the critical path has caused, and why."""
