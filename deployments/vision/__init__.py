"""Images, from their files to the vectors that take the place of their tokens."""
