"""The work behind the commands that take one model."""
