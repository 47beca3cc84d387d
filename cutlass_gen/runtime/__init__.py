"""Loads built libraries and calls them. Nothing here touches the driver before a GPU is needed."""
