"""These modules read a model's tensors and tokenizer from its folder."""
