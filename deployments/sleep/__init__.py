"""Sleep: an idle replica gives back its memory and keeps its process, and sleepers take turns."""
