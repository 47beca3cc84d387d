"""A model's weights: where they come from, what is computed from them once, and how their file is laid out."""
