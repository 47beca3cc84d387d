"""The epilogue language: parsed into a tree, and only ever rendered from that tree."""
