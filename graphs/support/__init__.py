"""Errors, files, progress and compiled loops: nothing about graphs."""
