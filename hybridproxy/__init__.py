"""One ClickHouse table over MergeTree and Iceberg. The commands and the YAML file are the API."""

__version__ = "0.3.0"
__all__ = ["__version__"]
