"""Carrying out a plan, and the other commands that change a run folder or a recipe."""
