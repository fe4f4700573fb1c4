"""Presents what the analysis found as text, metrics, spans, webhook posts and a web page."""
