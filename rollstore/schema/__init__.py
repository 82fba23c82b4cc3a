"""Fields, names, dtypes and errors: what every other folder agrees on."""
