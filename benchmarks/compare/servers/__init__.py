"""Small HTTP servers around what has none. Each takes its port as its first argument."""
