"""A package, so that the browser ends with its tests."""
