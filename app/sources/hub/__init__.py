"""Getting a Hugging Face model onto the disk, and telling what it is for. `workers.hub` runs it."""
