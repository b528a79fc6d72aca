"""Planning for language models, and generating with the plan."""
