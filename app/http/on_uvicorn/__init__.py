"""Everything that reaches inside uvicorn's HTTP protocol. On any other host, none of it is used."""
