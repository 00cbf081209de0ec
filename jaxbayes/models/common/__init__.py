"""What the models share. Nothing here is public."""
