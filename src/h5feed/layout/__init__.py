"""Values that say where an array's bytes lie, and which of them are wanted."""
