"""The one sampler with its KV cache, and beam search."""
