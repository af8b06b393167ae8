"""Linear algebra on matrices, and on operators that are known only by their products. Internal to exgrad."""
