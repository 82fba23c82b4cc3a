"""The `rollstore` command: a file for each subcommand, on the public API alone."""
