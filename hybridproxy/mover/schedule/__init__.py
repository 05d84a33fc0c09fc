"""Moves and trims that `serve` starts by itself."""
