"""Outside formats: `interface` says what one is, `registry` lists them, and `driver` stores what they read."""
