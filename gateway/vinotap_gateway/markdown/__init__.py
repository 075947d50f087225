"""Renders replies for the web page."""
