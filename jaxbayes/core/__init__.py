"""What every other folder needs: trees, keys, compilation, batching, weights and files."""
