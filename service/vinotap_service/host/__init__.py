"""Keeps the configured models: loads and unloads them, leases them to requests, and supervises processes."""
