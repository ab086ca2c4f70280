"""Shared infrastructure: errors, atomic file output, progress bars, settings and class schemes."""
