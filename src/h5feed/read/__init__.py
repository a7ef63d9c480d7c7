"""Moves selected bytes into buffers: through the core, or else through h5py or NumPy."""
