"""What outlives the fleet: SQLite in a folder, or PostgreSQL."""
