"""The records that ranks and the hub exchange. All but `decoding` uses only the standard library."""
