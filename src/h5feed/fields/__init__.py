"""What a user can ask to have in a sample, and the plan that each field is compiled to."""
