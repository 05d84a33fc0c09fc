"""Decides what ClickHouse runs for a query. It knows no protocol."""
