"""What movers remember, the events that change it, and what observations mean. No I/O."""
