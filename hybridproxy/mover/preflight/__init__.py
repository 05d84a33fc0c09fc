"""What must hold before a mover starts. `check` runs the same code."""
