"""Predicts what work will cost, and senses when to spend less."""
