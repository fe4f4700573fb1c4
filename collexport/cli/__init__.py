"""The `collexport` command: one file per subcommand."""
