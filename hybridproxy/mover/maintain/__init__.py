"""Compaction, retention and the expiry of snapshots."""
