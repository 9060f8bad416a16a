"""Reaching a model over HTTP, whatever its wire format."""
