"""Descriptors, h5py handles, staging, the system's limits and fork."""
