"""Measures of a trained model on held-out data."""
