"""Remembered partial results of Iceberg segments."""
