"""A portable CPU platform: the operators and the graph backend that a device supplies."""
