"""What the HTTP protocols share."""
