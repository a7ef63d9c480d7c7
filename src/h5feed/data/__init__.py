"""The datasets, and how what they read becomes samples and batches."""
