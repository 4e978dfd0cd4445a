"""The side of Fleetserve that knows models."""
