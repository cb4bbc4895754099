"""Private. Sources, weight formats, adapters and tokenizers."""
