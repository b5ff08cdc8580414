"""What users call: the command line, the runner, inspect and chat."""
