"""Checks of a definition, and of a change to one."""
