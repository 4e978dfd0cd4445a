"""Alembic's scripts, which bring a store of any earlier release to this one's format."""
