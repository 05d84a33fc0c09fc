"""Iceberg export, verification and trim."""
