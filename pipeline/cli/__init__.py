"""The commands' arguments and help. Their work is imported lazily, so that `--help` is instant."""
