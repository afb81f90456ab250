"""Sources of rows, batches, and the schemas of inputs and results."""
