"""The .mar format, read and written."""
