"""Generation, in four stages that each run once: resolve, prepare, fit and run."""
