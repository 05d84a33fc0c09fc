"""The status page, the metrics and the log."""
