"""Writing a copy of the data with some labels changed and some rows left out, one module per kind of file."""
