"""Records, the Merkle tree over them, signed checkpoints, and the writer that commits all three."""
