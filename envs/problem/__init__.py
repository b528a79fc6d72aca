"""Clusters, problems, plans and their files: plain data, which measures and discovers nothing."""
