"""OpenVINO IR models: their graph, and the sub-models cut from them."""
