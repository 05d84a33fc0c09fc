"""Carry statements out on cold rows: recorded first, in order, and exactly once."""
