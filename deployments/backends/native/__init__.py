"""The native GPT, and Q8_0 GGUF files on our own CPU kernels."""
