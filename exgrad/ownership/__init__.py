"""Which example owns each entry of a tensor: by following the graph's structure, or else by probing it."""
