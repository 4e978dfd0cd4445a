"""Implementations of the Tokenizer interface that several backends share."""
