"""From conversations to token ids and back, through a model's chat template."""
