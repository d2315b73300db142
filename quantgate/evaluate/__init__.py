"""These modules decode with a model and score its predictions, on plain token sequences."""
