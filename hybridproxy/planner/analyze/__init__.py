"""What the names and the expressions of a query mean."""
