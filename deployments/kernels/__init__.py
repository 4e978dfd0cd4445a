"""Fleetserve's own kernels."""
