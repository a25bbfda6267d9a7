"""What to draft, and how much: lookup in a request's own text, and the depth governor."""
