"""Hybrid tables: their definitions, and how those are checked, published and followed."""
