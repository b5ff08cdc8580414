"""Looking at runs and models without changing them."""
