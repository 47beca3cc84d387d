"""Turns a fused group into statements, and deals those to threads."""
