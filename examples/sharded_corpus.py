"""Shard a corpus over processes, and merge their reports.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_corpus.py

The model is a table of byte pairs, so nothing is downloaded. Any other model fits in its place.
"""

import itertools
import os
from pydoc_data.topics import topics

# Keras reads this as it is imported.
os.environ["KERAS_BACKEND"] = "torch"

import numpy as np
import torch
import torch.distributed as dist

from keras_perplexity import Report, evaluate_corpus

VOCAB_SIZE = 256  # Each byte is a token.
# Every pair starts with this count, so that a pair that training never saw is still possible.
SMOOTHING = 0.01

# Half of Python's own documentation trains the model, and the other half is the corpus.
texts = [topics[name] for name in sorted(topics)]
training_text = "".join(texts[::2])
documents = texts[1::2]

training_ids = training_text.encode()
pair_counts = np.full((VOCAB_SIZE, VOCAB_SIZE), SMOOTHING, dtype="float32")
for previous_id, next_id in itertools.pairwise(training_ids):
    pair_counts[previous_id, next_id] += 1


def model(ids: torch.Tensor) -> np.ndarray:
    """Return how often each byte followed each id. `evaluate_corpus` normalizes the rows."""
    return pair_counts[ids.cpu().numpy()]


dist.init_process_group("gloo")
rank = dist.get_rank()
world_size = dist.get_world_size()
start = rank * len(documents) // world_size
stop = (rank + 1) * len(documents) // world_size
shard = documents[start:stop]

# With more ranks than documents, some shards are empty and give no report.
own_report = None
if shard:
    own_report = evaluate_corpus(
        model, shard, context_length=256, tokenizer=str.encode, bos_token_id=0, verbose=0
    )

gathered = [None] * world_size
dist.all_gather_object(gathered, own_report)
if rank == 0:
    reports = [report for report in gathered if report is not None]
    print(Report.merge(*reports))
dist.destroy_process_group()
