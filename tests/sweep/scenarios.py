"""The ways in which the sweep hands a model to `evaluate_corpus`."""

from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity import evaluate_corpus
from sweep.corpora import Corpus, plain_corpus, prompted_corpus, unbatched_corpus
from sweep.tolerances import BFLOAT16, BFLOAT16_UNBATCHED, FLOAT32, Tolerance


class Scenario(NamedTuple):
    """One call of `evaluate_corpus`."""

    name: str
    corpus: Corpus
    model_arguments: Callable
    """From a model to the argument `model`, and `head` if there is one."""
    tolerances: dict[str, Tolerance]
    """The dtypes in which it runs, each with its tolerance."""
    may_be_refused: bool = False
    """Whether a `ValueError` is a right answer even for a sound model."""

    def evaluate(self, model):
        """Return the report of this scenario's corpus, with the loss of each token."""
        return evaluate_corpus(
            **self.model_arguments(model),
            documents=self.corpus.documents,
            prompts=self.corpus.prompts,
            context_length=self.corpus.context_length,
            batch_size=self.corpus.batch_size,
            from_logits=True,
            keep_tokens=True,
            verbose=0,
        )


def _as_it_is(model):
    return {"model": model}


def _inside_a_lambda(model):
    return {"model": lambda ids: model(ids, use_cache=False).logits}


def _as_body_and_head(model):
    return {"model": model.base_model, "head": model.get_output_embeddings()}


DIRECT = Scenario(
    name="direct",
    corpus=plain_corpus(),
    model_arguments=_as_it_is,
    tolerances={"float32": FLOAT32, "bfloat16": BFLOAT16},
)
# In a batch, the noise of bfloat16 would hide a lost rounding or a scale of one percent.
UNBATCHED = Scenario(
    name="unbatched",
    corpus=unbatched_corpus(),
    model_arguments=_as_it_is,
    tolerances={"bfloat16": BFLOAT16_UNBATCHED},
)
LAMBDA = Scenario(
    name="lambda",
    corpus=plain_corpus(),
    model_arguments=_inside_a_lambda,
    tolerances={"float32": FLOAT32},
)
# Many models do more between their body and their logits than to apply the output embeddings.
HEAD = Scenario(
    name="head",
    corpus=plain_corpus(),
    model_arguments=_as_body_and_head,
    tolerances={"float32": FLOAT32},
    may_be_refused=True,
)
PROMPTS = Scenario(
    name="prompts",
    corpus=prompted_corpus(),
    model_arguments=_as_it_is,
    tolerances={"float32": FLOAT32, "bfloat16": BFLOAT16},
)

SCENARIOS = {
    "transformers": [DIRECT, UNBATCHED, LAMBDA, HEAD, PROMPTS],
    "keras_hub": [DIRECT, UNBATCHED],
}
"""For each library, the scenarios that its models go through."""
