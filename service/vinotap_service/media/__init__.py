"""Fetches and decodes images, documents and sound, and cuts images into a model's tiles."""
