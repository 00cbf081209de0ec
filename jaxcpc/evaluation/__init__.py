"""What to do with a trained model: embed data, probe the features, and learn from few labels."""
