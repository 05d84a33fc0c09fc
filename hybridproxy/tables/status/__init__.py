"""How each table stands."""
