"""Changing a running fleet: what a deploy keeps, replaces and refuses, and how a fleet stops."""
