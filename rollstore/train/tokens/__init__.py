"""`Tokens`: rollouts as the inputs of a causal language model."""
