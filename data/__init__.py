"""Reading, splitting and encoding data. Nothing here imports torch."""
