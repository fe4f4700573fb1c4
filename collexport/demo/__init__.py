"""The jobs that `collexport demo` runs."""
