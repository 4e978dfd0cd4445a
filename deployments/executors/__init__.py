"""What runs a model on our engine: the two executors, the KV pool, attention and the runners."""
