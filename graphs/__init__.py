"""What is computed: the graph type, importers, the model zoo and structural features."""
