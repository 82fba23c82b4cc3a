"""A public module for each training library that rollstore plugs into."""
