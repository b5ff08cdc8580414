"""The data and the judges that the built-in recipes write into a run folder."""
