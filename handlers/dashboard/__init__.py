"""A read-only web view of the run history, and its overview for the terminal."""
