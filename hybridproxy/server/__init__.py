"""HTTP in and out: request forms, relay, limits, cache and the admin listener."""
