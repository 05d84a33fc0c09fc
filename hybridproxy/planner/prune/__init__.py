"""Which segments a query's filters rule out."""
