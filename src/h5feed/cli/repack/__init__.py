"""`h5feed repack`."""
