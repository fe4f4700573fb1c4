"""The records that ranks and the hub exchange, and their encodings. It uses only the standard library."""
