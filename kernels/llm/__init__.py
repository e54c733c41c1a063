"""Language models from a Hugging Face config.json; see docs/models.md."""
