"""The commands that use a trained model: `chat`, `predict`, `score` and `eval`."""
