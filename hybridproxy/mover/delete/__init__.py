"""Delete rows from every segment: for `delete`, for `delete --erase` and for `keep_total`."""
