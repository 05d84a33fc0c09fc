"""Freeing hot rows that Iceberg is verified to hold."""
