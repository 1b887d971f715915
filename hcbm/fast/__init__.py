"""What replaces the plain step or a plain network, and the gate that chooses it."""
