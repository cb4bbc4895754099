"""Private. Sources and formats, read into a model spec, lazy weights and a tokenizer."""
