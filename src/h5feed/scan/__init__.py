"""Finds the files and the layouts in them, and makes the files agree on what values mean."""
