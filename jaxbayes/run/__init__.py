"""The one driver: chains, chunks, devices, progress and checkpoints."""
