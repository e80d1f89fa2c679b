"""The records that pass between the parts of the fused head."""

from collections.abc import Callable
from typing import NamedTuple

from keras_perplexity._backends import Array


class Operands(NamedTuple):
    """The arrays of `hidden @ weight + bias`. Their gradients are held in this record too."""

    hidden: Array
    """Of shape `(..., hidden_size)`."""
    weight: Array
    """Of shape `(hidden_size, vocab_size)`, or the reverse if `Head.transposed`."""
    bias: Array | None


NO_GRADS = Operands(hidden=None, weight=None, bias=None)


class Wanted(NamedTuple):
    """For each of the `Operands`, whether its gradient is asked for.

    Three parties ask. The framework says in its forward step which operands are `tracked`, and in
    its backward step which gradients are `needed`. A pass is told which are `wanted` of it.
    """

    hidden: bool
    weight: bool
    bias: bool


NONE_WANTED = Wanted(hidden=False, weight=False, bias=False)


class Targets(NamedTuple):
    """Which class each row should predict. The arrays have the shape `hidden.shape[:-1]`."""

    labels: Array
    """Valid int32 ids."""
    scored: Array
    """Booleans. No matmul is spent on a row that is not scored."""
    sum_weights: Array | None = None
    """Each row's weight in the loss whose gradients are taken, `sum(sum_weights * losses)`. They
    are 0 at unscored rows. A caller gives them only if it differentiates nothing but that sum."""


class Head(NamedTuple):
    """The settings of a pass, which are constants to a compiler."""

    soft_cap: float | None
    transposed: bool
    dtype: str
    """The dtype of the results, and of all sums."""
    matmul_dtype: str
    """The dtype of a matmul's operands, and of the logits that it gives."""
    on_cpu: bool
    with_top1: bool
    """Whether to find out too if each label has the largest logit, for an accuracy."""

    @property
    def vocab_axis(self) -> int:
        """The axis of the weight that runs over the vocabulary."""
        return 0 if self.transposed else 1


class HeadLosses(NamedTuple):
    """What a route returns. The arrays have the labels' shape, and are 0 at unscored rows."""

    losses: Array
    is_top1: Array | None
    """If asked for, 1.0 where the label is the class that `argmax` of the logits gives."""


class PassOutputs(NamedTuple):
    """What a pass returns: the fields of `HeadLosses`, and gradients."""

    losses: Array
    is_top1: Array | None
    grads: Operands
    """Those of `sum(sum_weights * losses)` in `Head.dtype`, and None for any that is not wanted."""


type Pass = Callable[[Head, Wanted, Operands, Targets], PassOutputs]


class VocabShard:
    """The part of the vocabulary that this device holds. Here it is the whole.

    Where it is a part, `jax_sharding` overrides the methods to join the devices' results.
    """

    def first_class(self, shard_size: int) -> Array:
        return 0

    def max_over_shards(self, x: Array) -> Array:
        return x

    def sum_over_shards(self, x: Array) -> Array:
        return x


WHOLE_VOCABULARY = VocabShard()


class SoftmaxInputs(NamedTuple):
    """The input of the softmax step, for one block of rows."""

    products: Array
    """`hidden @ weight`, before the bias and the soft cap. The step may overwrite it."""
    bias: Array | None
    labels: Array
    sum_weights: Array | None
    """If given, the step also returns the gradient of the losses' sum with these weights."""
    shard: VocabShard


class SoftmaxResults(NamedTuple):
    """The output of the softmax step."""

    losses: Array
    is_top1: Array | None
    products_grad: Array | None
    """It has the dtype of the products, and lies in their memory where arrays can change."""
