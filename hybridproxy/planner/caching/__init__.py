"""Which results of an Iceberg segment can be remembered."""
