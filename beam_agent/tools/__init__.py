"""Tools: their options, their signatures, and the one executor with its approval gate."""
