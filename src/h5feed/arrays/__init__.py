"""`h5feed.open`: groups and arrays, for use inside any Dataset. Nothing here imports torch."""
