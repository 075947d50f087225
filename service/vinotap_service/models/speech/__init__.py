"""Whisper: its export, its features and tokens, and the graphs that run it."""
