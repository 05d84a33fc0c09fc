"""What each kind of statement does to a tiered table. It has no I/O."""
