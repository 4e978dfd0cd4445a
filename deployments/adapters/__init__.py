"""LoRA adapters that run unmerged: their files, their fit to a base model, and a replica's pool."""
