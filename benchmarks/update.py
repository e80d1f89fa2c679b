"""The section `update`: the time, memory and error of one large update, for every contestant."""

from collections.abc import Iterator

import contestants
from backend import ON_GPU
from batches import Shape, make_batch, name_of_scores
from memory import extra_memory
from records import UpdateRow
from timing import race

BATCH_SIZE = 8
GPU_LENGTH = 1024
# On a CPU the length shrinks as the vocabulary grows, so that each batch has about as many scores.
CPU_SCORES_PER_SEQUENCE = 3 * 2**22
# An update on a GPU is so quick that one call gives no steady time.
REPEATS = 5 if ON_GPU else 1


def rows() -> Iterator[UpdateRow]:
    # These are the vocabularies of Llama 2, GPT-2, Llama 3 and Gemma 3.
    yield measure_update(typical_shape(vocab_size=32_000))
    yield measure_update(typical_shape(vocab_size=50_257))
    yield measure_update(typical_shape(vocab_size=50_257), from_logits=False)
    yield measure_update(typical_shape(vocab_size=128_256), dtype="bfloat16")
    yield measure_update(typical_shape(vocab_size=262_144))

    odd_sizes = Shape(batch_size=3, length=211, vocab_size=99_991)
    yield measure_update(odd_sizes, dtype="float16")

    one_long_row = Shape(batch_size=1, length=1, vocab_size=4_000_037)
    yield measure_update(one_long_row, repeats=5)

    bert_length = GPU_LENGTH if ON_GPU else 384
    bert = Shape(batch_size=BATCH_SIZE, length=bert_length, vocab_size=30_522)
    yield measure_update(bert, masked=True)


def typical_shape(*, vocab_size: int) -> Shape:
    length = GPU_LENGTH if ON_GPU else CPU_SCORES_PER_SEQUENCE // vocab_size
    return Shape(batch_size=BATCH_SIZE, length=length, vocab_size=vocab_size)


def measure_update(
    shape: Shape,
    *,
    dtype: str = "float32",
    from_logits: bool = True,
    masked: bool = False,
    repeats: int = REPEATS,
) -> UpdateRow:
    batch = make_batch(shape, dtype=dtype, from_logits=from_logits, masked=masked)
    lineup = contestants.lineup(from_logits=from_logits, masked=masked)

    # The errors come first, while each metric holds this batch only once.
    errors = {}
    for name, contestant in lineup.items():
        outcome = contestant.update(*batch.arguments())
        perplexity = float(contestant.perplexity(outcome))
        errors[name] = abs(perplexity / batch.exact_perplexity - 1)

    updates = {name: contestant.update for name, contestant in lineup.items()}
    reads = contestants.single_reads()
    times = race(updates | reads, make_arguments=batch.arguments, rounds=3, repeats=repeats)

    extra_mib = {}
    for name, contestant in lineup.items():
        arguments = batch.arguments()
        extra_mib[name] = extra_memory(contestant.update, *arguments, lower=contestant.lower)

    return UpdateRow(
        shape=shape,
        input=f"{dtype} {name_of_scores(from_logits=from_logits)}",
        masked=masked,
        read=min(times[name] for name in reads),
        ms={name: times[name] for name in updates},
        mib=extra_mib,
        error=errors,
    )
