"""From limits to claims, and from evidence to their verdicts. It needs no torch and no model."""
