"""Reproduce GPT-2's published perplexity of 29.94 on WikiText-2.

    KERAS_BACKEND=torch python benchmarks/wikitext.py wikitext-2-test.txt

The file is the raw test split, its rows joined with two newlines.
"""

import pathlib
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from keras_perplexity import evaluate_corpus

NAME = "openai-community/gpt2"
text = pathlib.Path(sys.argv[1]).read_text(encoding="utf-8")
ids = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
model = AutoModelForCausalLM.from_pretrained(NAME)
corpora = {
    "The first 8,193 tokens": ids[:8193],
    "Each 1,024 tokens a document": [ids[i : i + 1024] for i in range(0, len(ids), 1024)],
    "One document": ids,
}
for title, documents in corpora.items():
    report = evaluate_corpus(model, documents, context_length=1024, from_logits=True)
    print(f"{title}\n{report}\n")
