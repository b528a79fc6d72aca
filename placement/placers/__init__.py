"""The classical placers: heuristics, search and an exact solver."""
