"""The rollout server for Atropos environments and trainers."""
