"""Continuous batching over a paged cache: plan, run, sample, commit."""
