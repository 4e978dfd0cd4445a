"""From a request to a replica: the model table, health, admission and resume."""
