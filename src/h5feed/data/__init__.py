"""Datasets, the loader and the sampler: the only part of the library that imports torch."""
