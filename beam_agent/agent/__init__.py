"""The agent loop and its parts. `loop.py` is the place to start reading."""
