"""The YAML file: its keys, and reading it."""
