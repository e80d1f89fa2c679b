"""Reproduce GPT-2's published perplexity of 29.94 on WikiText-2.

    KERAS_BACKEND=torch python benchmarks/wikitext.py wikitext-2-test.txt

The file is the raw test split, its rows joined with two newlines. This script stands apart from
`run.py`, and docs/definitions.md quotes its figures.
"""

import pathlib
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from keras_perplexity import evaluate_corpus

MODEL_NAME = "openai-community/gpt2"
CONTEXT_LENGTH = 1024
# This fills eight windows, as the first token is not scored.
SAMPLE_LENGTH = 8 * CONTEXT_LENGTH + 1

text_file = pathlib.Path(sys.argv[1])
text = text_file.read_text(encoding="utf-8")
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
ids = tokenizer(text, verbose=False)["input_ids"]
model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)

chunk_starts = range(0, len(ids), CONTEXT_LENGTH)
chunks = [ids[start : start + CONTEXT_LENGTH] for start in chunk_starts]
corpora = {
    f"The first {SAMPLE_LENGTH:,} tokens": ids[:SAMPLE_LENGTH],
    f"Each {CONTEXT_LENGTH:,} tokens a document": chunks,
    "One document": ids,
}
for title, documents in corpora.items():
    report = evaluate_corpus(model, documents, context_length=CONTEXT_LENGTH, from_logits=True)
    print(f"{title}\n{report}\n")
