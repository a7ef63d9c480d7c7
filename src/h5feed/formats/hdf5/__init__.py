"""Finds the layouts of an HDF5 file's arrays, with h5py."""
