"""What holds for every prompt: a bound from the weights alone, and a search where the bound does not fit."""
