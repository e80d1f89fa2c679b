"""Shard a corpus over processes, and merge their reports.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_corpus.py

The model is a table of byte pairs, so nothing is downloaded. Any other model fits in its place.
"""

import os
from pydoc_data.topics import topics

os.environ["KERAS_BACKEND"] = "torch"

import numpy as np
import torch.distributed as dist

from keras_perplexity import Report, evaluate_corpus

texts = [topics[name] for name in sorted(topics)]
training, documents = np.frombuffer("".join(texts[::2]).encode(), "uint8"), texts[1::2]
counts = np.full((256, 256), 0.01, "float32")
np.add.at(counts, (training[:-1], training[1:]), 1)

dist.init_process_group("gloo")
rank, processes = dist.get_rank(), dist.get_world_size()
shard = documents[rank * len(documents) // processes : (rank + 1) * len(documents) // processes]
report = None
if shard:
    report = evaluate_corpus(
        lambda ids: counts[ids.cpu().numpy()],
        shard,
        context_length=256,
        tokenizer=str.encode,
        bos_token_id=0,
        verbose=0,
    )
reports = [None] * processes
dist.all_gather_object(reports, report)
if rank == 0:
    print(Report.merge(*filter(None, reports)))
dist.destroy_process_group()
