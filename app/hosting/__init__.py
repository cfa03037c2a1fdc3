"""This process: its sockets, its log and its shutdown."""
