"""Notice what is done to a hot table without the proxy."""
