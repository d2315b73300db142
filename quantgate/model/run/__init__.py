"""These modules run a model's blocks one at a time, on dense or packed weights."""
