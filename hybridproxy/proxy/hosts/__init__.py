"""Upholds the restrictions by host, which ClickHouse would check against the proxy's address."""
