"""The routes under /eagle3, and the messages that carry them to every rank."""
