"""Embedding and reranking, which both run texts through an encoder."""
