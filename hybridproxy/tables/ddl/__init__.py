"""The views and tables that are created in ClickHouse for a definition."""
