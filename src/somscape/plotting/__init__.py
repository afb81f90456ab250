"""Figures drawn from arrays, as scenes that `export` converts to PNG, SVG or Matplotlib."""
