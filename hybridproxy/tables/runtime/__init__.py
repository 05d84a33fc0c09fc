"""Keeping the published tables in step with the file while the proxy runs."""
