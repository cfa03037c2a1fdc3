"""The tasks that read text, other than open-ended generation."""
