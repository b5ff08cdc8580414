"""From pretraining text to deduplicated documents and token windows."""
