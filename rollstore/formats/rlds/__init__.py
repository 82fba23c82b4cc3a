"""RLDS, the format of Open X-Embodiment, read without TensorFlow."""
