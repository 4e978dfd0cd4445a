"""Fleetserve and its peers, side by side. `__main__` measures and `report` tabulates."""
