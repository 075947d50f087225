"""The HTTP server: uvicorn, with limits on all that a connection can hold or cost before and between requests."""
