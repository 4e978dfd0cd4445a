"""Triton kernels. Importing a module here imports Triton, which only CUDA builds of torch bring."""
