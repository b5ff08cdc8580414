"""The process around a stage: device, ranks, signals, console, checkpoints and the hub."""
