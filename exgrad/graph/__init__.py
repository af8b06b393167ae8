"""What we know of autograd itself: its nodes, how they are linked, backward passes, and leaving no trace of those."""
