"""The kinds of sample. Each has an index, which says what a sample's number means."""
