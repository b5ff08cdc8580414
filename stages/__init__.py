"""One module for each stage, whose `run(job)` reads from top to bottom. No stage imports another."""
