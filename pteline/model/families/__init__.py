"""A family is a module here, named after its `model_type`, whose `Config` says how it differs from Llama."""
