"""The `rollstore` command: a file for each subcommand, on the public API and on `look` and `web`."""
