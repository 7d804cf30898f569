"""How weights and state lie in memory. Algorithms know nothing of this."""
