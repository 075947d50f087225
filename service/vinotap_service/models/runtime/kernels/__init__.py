"""Native CPU kernels for compressed weights: their C++, its build, and the edit that puts them into a graph."""
