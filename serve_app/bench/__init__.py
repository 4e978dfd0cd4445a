"""The load generator behind `fleetserve bench` and the comparison with other servers."""
