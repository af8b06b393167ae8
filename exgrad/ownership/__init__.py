"""Which example owns each entry of a tensor: by the graph's structure, by probing one node, or by probing them all."""
