"""The rollout server and the viewer."""
