"""The datasets, and what is made of a whole one: its parts and its statistics."""
