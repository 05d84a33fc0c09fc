"""What each range of rows is: settled, late or in conflict."""
