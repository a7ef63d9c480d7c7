"""The loader and the sampler."""
