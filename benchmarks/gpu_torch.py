"""The torch side of `gpu_worker.py`: our results, the contestants, and their memory."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpu_problem import MASK_ID, Problem
from torch import Tensor

from keras_perplexity import LazyLogits, TokenCrossentropy

type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes the fields of `Arguments`, and returns the mean loss."""
type Step = Callable[[], tuple[Tensor, ...]]


class Arguments(NamedTuple):
    hidden: Tensor
    weight: Tensor
    labels: Tensor


def device_name() -> str:
    return torch.cuda.get_device_name()


def our_results(problem: Problem) -> dict[str, np.ndarray]:
    options = {"dtype": getattr(torch, problem.dtype), "device": "cuda", "requires_grad": True}
    parameters = {name: torch.tensor(x, **options) for name, x in problem.parameters.items()}
    logits = LazyLogits(**parameters, soft_cap=problem.soft_cap, transposed=True)
    loss = TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum")(problem.labels, logits)
    loss.backward()
    results = {"loss": loss.detach()} | {name: x.grad for name, x in parameters.items()}
    return {name: x.double().cpu().numpy() for name, x in results.items()}


def random_arguments(
    num_tokens: int, hidden_size: int, vocab_size: int, masked_share: float
) -> Arguments:
    torch.manual_seed(0)
    hidden = torch.randn(num_tokens, hidden_size, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(vocab_size, hidden_size, device="cuda", dtype=torch.bfloat16)
    weight /= hidden_size**0.5
    labels = torch.randint(vocab_size, (num_tokens,), device="cuda")
    labels[torch.rand(num_tokens, device="cuda") < masked_share] = MASK_ID
    return Arguments(hidden, weight, labels)


def contestants(arguments: Arguments, *, with_gradients: bool) -> dict[str, Step]:
    """Each step returns the loss, and then any gradients."""
    torch.compiler.reset()
    token_loss = TokenCrossentropy(mask_token_id=MASK_ID)

    def ours(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return token_loss(labels, LazyLogits(hidden, weight, transposed=True))

    losses: dict[str, Loss] = {
        "ours": ours,
        "ours, compiled": torch.compile(ours, dynamic=False),
        "cross_entropy, compiled": torch.compile(cross_entropy, dynamic=False),
    }
    if importlib.util.find_spec("liger_kernel"):
        losses["Liger"] = liger
    if importlib.util.find_spec("cut_cross_entropy"):
        losses["Cut Cross-Entropy"] = cut_cross_entropy
    step = loss_and_gradients if with_gradients else loss_alone
    return {name: functools.partial(step, loss, arguments) for name, loss in losses.items()}


def cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)


def liger(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)


def cut_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """By default its gradients leave out small terms, so they are not exact."""
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels)


def loss_alone(loss: Loss, arguments: Arguments) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return (loss(*arguments),)


def loss_and_gradients(loss: Loss, arguments: Arguments) -> tuple[Tensor, ...]:
    hidden = arguments.hidden.detach().requires_grad_()
    weight = arguments.weight.detach().requires_grad_()
    value = loss(hidden, weight, arguments.labels)
    return value.detach(), *torch.autograd.grad(value, (hidden, weight))


def peak_bytes(step: Step) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before
