"""What crosses processes: specs, shares, requests, replies and what is known of a model."""
