"""Reads PDFs, TIFFs and text files into pages."""
