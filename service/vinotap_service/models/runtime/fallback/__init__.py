"""Serves, one request at a time, the models that the paged engine cannot."""
