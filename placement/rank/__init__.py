"""A learned cost model that ranks a graph's configurations, so that a search times only the best few."""
