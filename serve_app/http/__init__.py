"""What the dialects share: limits, guards, errors, streams and reply parsing."""
