"""Consumers of the event stream. Each module has an `attach` that returns an attachment."""
