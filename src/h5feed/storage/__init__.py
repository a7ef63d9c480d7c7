"""Where bytes lie, and the two ways to fetch them: natively, or through h5py and NumPy."""
