"""What a process holds open, what it may use of the machine, and what happens to both in a fork."""
