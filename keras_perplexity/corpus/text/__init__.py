"""From documents, as users hold them, to sequences of token ids.

`reader` goes through the corpus, and `documents` establishes what each item is. `tokenizers`
turns text into ids. `sequences` adds the prompt and the BOS, and marks the ids that are scored.
"""
