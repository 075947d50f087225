"""Turns tokens into the events of a reply."""
