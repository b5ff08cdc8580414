"""Log-probabilities of chosen tokens, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = {"cpu": 1 << 23, "mps": 1 << 25, "cuda": 1 << 27}  # logits that are held at once
KEPT_CHUNKS = 2  # chunks whose gradient is kept for the backward pass; the others are recomputed


def logit_rules(config: Any) -> tuple[float, float | None]:
    """The factor and the soft cap that an architecture applies after its output layer."""
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


def finish_logits(raw: Tensor, config: Any) -> Tensor:
    """Turn the output layer's result into the model's fp32 logits, by its scale and soft cap."""
    scale, cap = logit_rules(config)
    logits = raw.float() if scale == 1 else raw.float() * scale
    return cap * torch.tanh(logits / cap) if cap else logits


def head_matrix(weight: Tensor, config: Any, dtype: torch.dtype) -> Tensor:
    """The output layer's weight in `dtype`. It is centred on its mean row before it is rounded.

    Shifting all logits together changes no probability. GPT-2's lie near -100, where bf16 has steps of 0.5.
    """
    weight = weight.detach()
    _, cap = logit_rules(config)
    if weight.dtype == dtype or cap:  # under a soft cap, a shift does change the probabilities
        return weight.to(dtype)
    return torch.sub(weight, weight.mean(0), out=torch.empty_like(weight, dtype=dtype))


def chosen_logprobs(
    model: Any,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    dtype: torch.dtype,
    frozen_head: Tensor | None = None,
) -> Tensor:
    """(tokens,) log-probabilities of `targets`, from (tokens, width) hidden states.

    `frozen_head` is the output layer's `head_matrix`, if that has been computed ahead.
    """
    layer = model.get_output_embeddings()
    needs_gradient = torch.is_grad_enabled() and hidden.requires_grad
    return _ChosenLogprobs.apply(
        hidden,
        layer.weight if frozen_head is None else frozen_head,
        getattr(layer, "bias", None),
        targets,
        model.config,
        temperature,
        dtype,
        needs_gradient,
    )


class _ChosenLogprobs(torch.autograd.Function):
    """The output layer, log-softmax and gather in one function that works on a chunk of tokens at a time.

    The gradient of a token's log-probability by its hidden state has one direction, whatever the loss is.
    The forward pass stores that direction while it has the logits, and the backward pass only scales it. The
    logits are needed again only if the output layer is itself trained.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        config: Any,
        temperature: float,
        dtype: torch.dtype,
        needs_gradient: bool,
    ) -> Tensor:
        states = hidden.to(dtype)
        matrix = head_matrix(weight, config, dtype)
        offset = None if bias is None else bias.to(dtype)
        scale, cap = logit_rules(config)

        def evaluate(rows: slice) -> tuple[Tensor, Tensor | None]:
            """The rows' log-probabilities, and the gradient of their cross-entropy by the logits."""
            logits = finish_logits(torch.nn.functional.linear(states[rows], matrix, offset), config)
            logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
            chosen = logprobs.gather(1, targets[rows, None])
            if not needs_gradient:
                return chosen[:, 0], None
            logit_gradient = logprobs.exp_().scatter_(1, targets[rows, None], chosen.expm1())
            if cap:
                logit_gradient.mul_(1 - (logits / cap).square())
            return chosen[:, 0], logit_gradient.to(dtype)

        size = max(CHUNK_ELEMENTS[hidden.device.type] // len(weight), 16)
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.trains_layer = any(ctx.needs_input_grad[1:3])
        ctx.factor = -scale / temperature
        ctx.evaluate = evaluate
        ctx.logit_gradients = []
        ctx.states = states
        ctx.shape = weight.shape
        ctx.direction = torch.empty_like(hidden) if needs_gradient else None
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in ctx.chunks:
            result[rows], logit_gradient = evaluate(rows)
            if logit_gradient is not None:
                ctx.direction[rows] = logit_gradient @ matrix
            ctx.logit_gradients.append(
                logit_gradient if ctx.trains_layer and len(ctx.logit_gradients) < KEPT_CHUNKS else None
            )
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream[:, None] * ctx.factor
        weight_gradient = upstream.new_zeros(ctx.shape) if ctx.needs_input_grad[1] else None
        bias_gradient = upstream.new_zeros(ctx.shape[0]) if ctx.needs_input_grad[2] else None
        for rows, kept in zip(ctx.chunks, ctx.logit_gradients, strict=True) if ctx.trains_layer else ():
            logit_gradient = ctx.evaluate(rows)[1] if kept is None else kept
            if weight_gradient is not None:
                weight_gradient += logit_gradient.T @ (ctx.states[rows] * upstream[rows]).to(
                    logit_gradient.dtype
                )
            if bias_gradient is not None:
                bias_gradient += logit_gradient.T @ upstream[rows, 0].to(logit_gradient.dtype)
        hidden_gradient = ctx.direction * upstream
        # The graph outlives backward while anything refers to the loss; these must not.
        ctx.evaluate = ctx.logit_gradients = ctx.states = ctx.direction = None
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None, None, None
