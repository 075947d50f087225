"""Stubs generated from protos/vinotap/v1 by `make stubs`."""
