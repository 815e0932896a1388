"""A whole pipeline, described in a YAML or JSON file."""
