"""`h5feed bench`."""
