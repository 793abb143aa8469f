"""A linear head and its log-softmax in one, holding a chunk of the vocabulary at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from stepfeed.torch.lazy_logits import Operation, apply_all
from stepfeed.torch.tensors import widened

# Logits in a chunk. A CPU wants them in its cache; an accelerator wants few, large kernels.
CPU_CHUNK, DEVICE_CHUNK = 2**20, 2**26
_NARROWEST = 128  # words; a narrower matrix product is slow


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    operations: tuple[Operation, ...],
    targets: Tensor,
) -> Tensor:
    """Return each target's log-probability under the logits `operations(hidden @ weight.T + bias)`.

    `hidden` has a row for each target. The operations are elementwise.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        if _chunk_width(hidden) < len(weight):
            chunked: Any = _Chunked
            log_probs: Tensor = chunked.apply(hidden, weight, bias, operations, targets)
            return log_probs
        logits = widened(apply_all(operations, functional.linear(hidden, weight, bias)))
        return -functional.cross_entropy(logits, targets, reduction="none")


class _Chunked(torch.autograd.Function):
    """It keeps each row's log-sum-exp, and makes the logits again in the backward pass.

    Chunks of words, unlike chunks of rows, write each part of the weight's gradient only once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        operations: tuple[Operation, ...],
        targets: Tensor,
    ) -> Tensor:
        chosen = widened(hidden.new_zeros(len(hidden), 1))
        # Small tensors made between the chunks would fragment the heap.
        sums = chosen.new_empty(math.ceil(len(weight) / _chunk_width(hidden)), len(hidden), 1)
        chunks = _chunks(hidden, weight, bias, targets)
        for own, (_, raw, columns, inside) in zip(sums, chunks, strict=True):
            logits = apply_all(operations, raw)
            torch.where(inside, widened(logits.gather(1, columns)), chosen, out=chosen)
            largest = widened(logits.amax(dim=1, keepdim=True)).nan_to_num_(neginf=0.0)
            own.copy_(_minus(logits, largest).exp_().sum(dim=1, keepdim=True).log_().add_(largest))
        total = sums.logsumexp(dim=0)
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        ctx.operations = operations
        return (chosen - total)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        of_hidden = widened(torch.zeros_like(hidden)) if needs_hidden else None
        of_weight = weight.new_empty(weight.shape) if needs_weight else None
        of_bias = torch.empty_like(bias) if needs_bias else None
        upstream = upstream[:, None]
        with torch.autocast(hidden.device.type, enabled=False):
            for words, raw, columns, inside in _chunks(hidden, weight, bias, targets):
                if ctx.operations:
                    with torch.enable_grad():
                        logits = widened(apply_all(ctx.operations, raw.requires_grad_()))
                    slope = logits - total
                else:
                    slope = _minus(raw, total)
                # The derivative by the logits is one-hot minus softmax.
                slope.exp_().scatter_add_(1, columns, -inside.to(slope.dtype))
                if ctx.operations:
                    [slope] = torch.autograd.grad(logits, raw, slope.mul_(-upstream))
                else:
                    slope = torch.mul(slope, -upstream, out=raw)
                if of_hidden is not None and of_hidden.dtype == slope.dtype:
                    of_hidden.addmm_(slope, weight[words])
                elif of_hidden is not None:
                    of_hidden += slope @ weight[words]
                if of_weight is not None:
                    torch.mm(slope.T, hidden, out=of_weight[words])
                if of_bias is not None:
                    of_bias[words] = slope.sum(dim=0)
        return of_hidden, of_weight, of_bias, None, None


def _minus(logits: Tensor, shift: Tensor) -> Tensor:
    """Subtract in place, or else widen in the same pass: memory sets the pace here."""
    return logits.sub_(shift) if logits.dtype == shift.dtype else logits - shift


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield some words, the head's output for them, each target's column, and if it is one."""
    width = _chunk_width(hidden)
    for first in range(0, len(weight), width):
        words = slice(first, first + width)
        raw = functional.linear(hidden, weight[words], None if bias is None else bias[words])
        wanted = targets[:, None] - first
        columns = wanted.clamp(0, raw.shape[1] - 1)
        yield words, raw, columns, columns == wanted


def _chunk_width(hidden: Tensor) -> int:
    words = (CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK) // max(len(hidden), 1)
    return max(words // _NARROWEST, 1) * _NARROWEST
