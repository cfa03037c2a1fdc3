"""Getting a model's files onto the disk."""
