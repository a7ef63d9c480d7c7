"""Finds a dataset's files, groups and layouts, and keeps them for the next start."""
