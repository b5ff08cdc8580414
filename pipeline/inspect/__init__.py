"""`trueup inspect` and `trueup compare`, which look at runs and models without changing them."""
