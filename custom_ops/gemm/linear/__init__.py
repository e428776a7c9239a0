"""Linear layers for few rows, whose time is that of reading their weights."""
