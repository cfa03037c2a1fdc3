"""Speech to text. Whisper has a way of its own through a recording, and other models share one."""
