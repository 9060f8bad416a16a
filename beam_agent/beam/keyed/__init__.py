"""Keyed, stateful agents.

`machine` has the rules, as pure functions. `activation` does the awaiting, on the background loop.
`transform` joins the two to Beam's state and timers.
"""
