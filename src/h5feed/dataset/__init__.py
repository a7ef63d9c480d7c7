"""The datasets and their fields, and how what they read becomes samples and batches."""
