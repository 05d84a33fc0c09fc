"""The replicas: which one takes a query, whether each answers, and HTTP connections to them."""
