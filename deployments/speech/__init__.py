"""Whisper: from a window of samples to timed text."""
