"""Models that read a text and give a vector or a score: embedding models and cross-encoders."""
