"""The layouts of HDF5 files."""
