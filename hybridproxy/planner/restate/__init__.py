"""Rules that say the same statement in other words, which is then planned in its place."""
