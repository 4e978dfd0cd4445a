"""One module per wire dialect. None imports another."""
