"""What other libraries mean by the groups and attributes that they write."""
