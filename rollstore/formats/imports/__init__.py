"""Reading outside formats into a store, a file for each."""
