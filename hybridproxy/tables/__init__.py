"""Schemas and casts, publishing, and safe watermark changes."""
