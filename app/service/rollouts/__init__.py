"""What a split shows: counts for each version, how the shadow's answers differ, and when to roll back."""
