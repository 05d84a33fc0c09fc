"""Makes the hot table's row policies and grants hold for its rows in the lake."""
