"""The training loop that every stage drives, its optimizers, and the items that losses are computed on."""
