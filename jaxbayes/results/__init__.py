"""What a run returns: the fit, its diagnostics, its files and its pictures."""
