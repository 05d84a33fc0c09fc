"""The one kind of error that is meant for people."""


class HybridError(Exception):
    """Says where, what, and what to do. Commands print it without a traceback."""
