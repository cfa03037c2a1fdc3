responseTimeout: 30  # For a stream, the longest gap between two pieces.
handler:
  max_new_tokens: 256
