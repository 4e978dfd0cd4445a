"""One module per dialect. None imports another."""
