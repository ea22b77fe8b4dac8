"""The class-incremental methods."""
