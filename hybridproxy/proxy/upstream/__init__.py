"""The side that faces ClickHouse."""
