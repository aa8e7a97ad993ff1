"""One clock and one logger, for train and eval alike."""
