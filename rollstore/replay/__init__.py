"""`ReplayBuffer`: online learning on a store."""
