"""The order of an epoch's samples, and the state from which it is resumed."""
