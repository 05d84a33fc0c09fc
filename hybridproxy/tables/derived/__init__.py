"""Local tables that are computed from a lake's files, and are never the only copy of a row."""
