"""Records and replays decode steps."""
