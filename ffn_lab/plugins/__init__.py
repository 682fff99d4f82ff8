"""A user's part: loading it, checking it, and knowing it again."""
