"""How many replicas each deployment should have. Pure functions, and the history that they use."""
