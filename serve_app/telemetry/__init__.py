"""Request metrics, and the actor that pools the figures of all processes."""
