"""The check, applied to the server's arguments before any weights load."""
