"""What a client can ask of the server, with no transport."""
