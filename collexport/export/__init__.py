"""What the analysis found, as text, metrics and spans."""
