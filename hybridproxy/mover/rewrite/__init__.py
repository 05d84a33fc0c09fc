"""The one way to change cold rows: ClickHouse does it, in a table that is made like the hot one."""
