"""Local ClickHouse nodes and sample data, for the demo, the tests and the benchmarks."""
