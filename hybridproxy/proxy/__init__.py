"""HTTP in and out: reads a request, runs the router's attempts, and relays the answer."""
