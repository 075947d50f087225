"""Compiles graphs for a device, and runs the engine's steps on them."""
