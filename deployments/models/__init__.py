"""Models as data: what each family computes, and from which tensors. It imports no runtime."""
