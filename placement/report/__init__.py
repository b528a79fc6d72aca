"""A plan explained: one HTML page that works offline, and a trace for Perfetto."""
