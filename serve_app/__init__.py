"""The side of Fleetserve that knows HTTP and the cluster."""
