"""What the torch backends share: the KV pool, attention, packed and quantised layers."""
