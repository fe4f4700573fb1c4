"""What a hub keeps on disk of each run: written, pruned and read. docs/recording-format.md has the format."""
