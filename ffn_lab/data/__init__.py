"""Sources → a DataSpec and splits that can be read by index."""
