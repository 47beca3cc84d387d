"""The scalar language: parsed into a tree, and only ever rendered from that tree."""
