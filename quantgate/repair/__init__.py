"""These modules rewrite a checkpoint without changing its function, by powers of two and by zero padding."""
