"""What the wire dialects share: limits, guards, errors, streams and reply parsing."""
