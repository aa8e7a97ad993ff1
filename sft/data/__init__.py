"""Files to conversations, to tokens and masks, to packed batches. Only `batches` loads JAX."""
