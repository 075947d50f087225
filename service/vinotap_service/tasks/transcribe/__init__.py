"""Speech to text: a recording is decoded in a helper, and heard by the worker one window at a time."""
