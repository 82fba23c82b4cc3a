"""`Mixture`: one dataset made of several."""
