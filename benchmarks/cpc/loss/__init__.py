"""The InfoNCE loss."""
