"""Writing a placed model as files that run without this package."""
