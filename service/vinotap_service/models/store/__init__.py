"""Finds, downloads, converts and verifies models, and keeps the results on disk."""
