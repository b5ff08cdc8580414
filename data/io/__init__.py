"""From a source to its files, and from a file of any format to its records."""
