"""The I/O around the planner: who is asking, and what ClickHouse says to its questions."""
