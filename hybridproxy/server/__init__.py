"""HTTP in and out: request forms, routing, the cache, limits and the relay."""
