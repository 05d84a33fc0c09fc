"""Notice what is done to a table in place without the proxy."""
