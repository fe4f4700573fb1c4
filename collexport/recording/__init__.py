"""What a hub keeps on disk of each run: written, pruned and read. docs/recordings.md has the format."""
