"""Speed, memory and accuracy, as ratios to peers in the same run."""
