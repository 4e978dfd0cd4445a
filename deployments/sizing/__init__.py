"""A model's shape and memory, read from its config and its tensor headers."""
