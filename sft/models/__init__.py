"""One decoder for every family. A family is a `ModelSpec` and a table of weight names."""
