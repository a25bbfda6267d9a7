"""The CPU platform's faster versions of what adaptive/ does in a step."""
