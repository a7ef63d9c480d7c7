"""`Loader`, which runs batches ahead of training, and the order in which it takes the samples."""
