"""The batching engine: token ids in, deltas out, over any Runner."""
