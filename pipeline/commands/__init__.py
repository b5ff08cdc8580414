"""The commands' arguments and help. Each imports what it needs when it runs, so that `--help` is instant."""
