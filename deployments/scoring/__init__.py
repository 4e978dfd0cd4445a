"""Reranking and embedding: one forward pass for each input, in batches that callers share."""
