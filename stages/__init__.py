"""One module per job. No stage imports another."""
