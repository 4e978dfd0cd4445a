"""One file for each family. `registry.py` finds every `Family` here."""
