"""Threads, the background loop, forks and timers. Nothing else touches asyncio's private names."""
