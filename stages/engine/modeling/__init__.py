"""Loading models, adding LoRA adapters, and the one forward pass."""
