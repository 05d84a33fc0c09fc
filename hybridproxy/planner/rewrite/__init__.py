"""The rules that put segments in the place of a hybrid table."""
