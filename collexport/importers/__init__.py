"""Other tools' files, read into a Trace and played back as events."""
