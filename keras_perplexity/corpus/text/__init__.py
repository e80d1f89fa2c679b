"""From documents, as users hold them, to sequences of token ids."""
