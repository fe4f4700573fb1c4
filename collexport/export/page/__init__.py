"""Shows a report as a web page, both on the hub and in the file that `analyze --html` writes."""
