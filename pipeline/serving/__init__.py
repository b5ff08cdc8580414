"""`trueup serve`: an OpenAI-compatible API, and web pages to chat with a model and to label its answers."""
