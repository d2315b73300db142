"""Model families, and running their blocks one at a time on dense or packed weights."""
