"""The admin listener: health, metrics and the status page."""
