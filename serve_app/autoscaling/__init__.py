"""How many replicas each deployment should have. Pure functions."""
