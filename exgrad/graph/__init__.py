"""All contact with autograd: its nodes, how they are linked, backward passes, and leaving no trace of those."""
