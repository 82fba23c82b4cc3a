"""Recording and playing Gymnasium environments."""
