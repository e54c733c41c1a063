"""Where the time and the room of a run go, read from the columns of its log."""
