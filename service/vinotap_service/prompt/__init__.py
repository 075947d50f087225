"""Turns messages into tokens and pixels."""
