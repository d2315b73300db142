"""These modules cover every prompt: by a bound from the weights alone, or by a search where that does not fit."""
