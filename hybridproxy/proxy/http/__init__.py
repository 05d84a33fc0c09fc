"""The front end for HTTP: reads a request, sends its attempts, and relays the response."""
