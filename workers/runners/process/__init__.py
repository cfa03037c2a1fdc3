"""Process workers: the server's side, the child's side, and what passes between them."""
