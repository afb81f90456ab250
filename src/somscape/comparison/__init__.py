"""Per-sample summaries and statistical tests between groups of samples."""
