"""Keeps what the ranks did in the last seconds and around the costliest step, for `export/perfetto.py`.

- `slices` turns segments, calls, GC pauses and samples into plain rows, and packs them into chunks.
- `costliest` ranks the steps, and `buffer` keeps a bounded number of chunks and chooses the ranks.
"""
