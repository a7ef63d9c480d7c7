"""`h5feed inspect`."""
