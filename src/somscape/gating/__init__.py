"""Gates: their model, their evaluation by the chunk, and FlowJo's and Gating-ML's files."""
