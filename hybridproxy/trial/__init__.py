"""Replays a table's real queries on both sides, while the real table still holds the moved rows.

`run` reads the `shapes` from the query log. `judge` has `replay` run each on the `real_table` and
through the router, and compares the `answers`. Nothing here changes a row or an object.
"""
