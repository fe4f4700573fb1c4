"""The records that ranks and the hub exchange. Only `decoding` needs more than the standard library."""
