"""What agents need of a chat: its template and tools, the grammar of a reply, and the calls in it."""
