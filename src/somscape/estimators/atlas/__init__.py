"""The `Atlas` estimator and its fitted state."""
