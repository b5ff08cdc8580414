"""The one training loop, its optimizers, and the losses' inputs."""
