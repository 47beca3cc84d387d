"""Renders a description with its configuration, or a graph, as source. The only importer of jinja2."""
