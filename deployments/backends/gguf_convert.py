"""The public import path of the GGUF converter."""

from deployments.backends.llama.convert import TYPES, cached_conversion, convert

__all__ = ["TYPES", "cached_conversion", "convert"]
