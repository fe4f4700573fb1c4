"""Turns docs/runbooks.md into the page that the hub serves, so that an alert's link needs no internet."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

SOURCE = Path(__file__).parent.parent / "docs" / "runbooks.md"
_HEAD = """<!doctype html>
<!-- Written by `make dashboards` from docs/runbooks.md. -->
<html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Runbooks · collexport</title>
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 46rem; margin: 2rem auto; padding: 0 1rem; }
h2:target { text-decoration: underline; }
</style>
"""


def page() -> str:
    """The hub has no other page of the docs, so a link to one becomes that page's name."""
    source = re.sub(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)", r"\1 (`docs/\2`)", SOURCE.read_text())
    body = MarkdownIt().render(source)
    return _HEAD + re.sub(r"<h2>(\w+)", lambda match: f'<h2 id="{match[1].lower()}">{match[1]}', body)
