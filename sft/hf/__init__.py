"""Hugging Face models as they lie on the Hub or on disk."""
