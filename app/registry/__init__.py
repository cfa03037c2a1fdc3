"""Names, versions, the model store and snapshots. Nothing here knows of HTTP."""
