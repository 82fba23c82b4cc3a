"""Writing a snapshot in outside formats, a file for each."""
