"""From files to a callable handler: archives, entry points, private modules and placement."""
