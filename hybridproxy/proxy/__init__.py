"""Serves clients: `http` and `native` are the two protocols, and the rest is common to both."""
