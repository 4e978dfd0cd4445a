"""Who may call the fleet: API keys, and the host names of a fleet without them."""
