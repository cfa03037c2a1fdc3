"""What is sent to a model for each task, and what it may answer."""
