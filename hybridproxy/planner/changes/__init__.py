"""Statements other than queries. None may be carried out on the hot rows alone."""
