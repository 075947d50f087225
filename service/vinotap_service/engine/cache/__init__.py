"""The KV cache. Each kind of layer is a cache group, with its own spec, block pool and block tables."""
