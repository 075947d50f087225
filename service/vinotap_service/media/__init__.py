"""Fetches and decodes images, and cuts them into a model's tiles."""
