"""The served head."""
