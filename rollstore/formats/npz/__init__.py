"""NumPy's .npz files, in the layouts of several libraries."""
