"""Sites that train with Transformers or with Lightning."""
