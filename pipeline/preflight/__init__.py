"""Checks and estimates of a run before it trains anything."""
