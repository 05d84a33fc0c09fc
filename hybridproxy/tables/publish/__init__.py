"""Publishing a definition on every replica."""
