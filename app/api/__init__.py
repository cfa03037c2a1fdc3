"""One module per protocol. Each turns a request into a job and a reply into a response."""
