"""`trueup export`: write a model for transformers, or for llama.cpp and Ollama."""
