"""The records that pass between the parts of the fused head."""

from typing import NamedTuple

from keras_perplexity._backends import Array


class Operands(NamedTuple):
    """The arrays of `hidden @ weight + bias`. Their gradients are held in this record too."""

    hidden: Array
    """Of shape `(..., hidden_size)`."""
    weight: Array
    """Of shape `(hidden_size, vocab_size)`, or the reverse if `Head.transposed`."""
    bias: Array | None


class Targets(NamedTuple):
    """Which class each row should predict. Both arrays have the shape `hidden.shape[:-1]`."""

    labels: Array
    """Valid int32 ids."""
    scored: Array
    """Booleans. No matmul is spent on a row that is not scored."""


class Head(NamedTuple):
    """The constants of a pass."""

    soft_cap: float | None
    transposed: bool
    dtype: str
    """The dtype of all arithmetic but the matmuls, and of the results."""
    with_top1: bool = False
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


class TileOutputs(NamedTuple):
    """What the forward pass over tiles returns. Every array is 0 at unscored rows."""

    losses: Array
    shift: Array
    """The row's largest logit."""
    log_total: Array
    """`log(sum(exp(logits - shift)))`."""
    is_top1: Array | None
    hidden_grad: Array | None
    """If asked for, the gradient of each row's loss with respect to its hidden state."""


class WeightGrads(NamedTuple):
    """What the backward pass over tiles returns."""

    weight: Array
    bias: Array | None


class NeededGrads(NamedTuple):
    """Which gradients the framework asks for."""

    hidden: bool
    weight_or_bias: bool


class RowFactors(NamedTuple):
    """All that the backward pass needs to know of each row, besides its hidden state and label."""

    upstream: Array
    """The gradient with respect to the row's loss."""
    label_grad: Array
    """The loss's gradient with respect to the label's logit: `p(label) - 1`."""
    shift: Array
    log_total: Array
