"""One file for each format of the store. A released one never changes."""
