"""From a file to layouts: one module for each format, and `detect` to choose among them."""
