"""The `collexport` command: one file for each subcommand, and the parts that they use."""
