"""A model's files: where they are, what their headers say, and what is derived from them."""
