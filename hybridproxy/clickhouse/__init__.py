"""All that knows a ClickHouse server: the client, its errors and settings, and the lock."""
