"""Using a trained model: chat, predictions, scores and evaluation."""
