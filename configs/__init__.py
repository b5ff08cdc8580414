"""The typed schema and the built-in recipes."""
