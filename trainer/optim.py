"""Optimizers that need more than a `_target_`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tasks.extras import require

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_MUON_KEYS = list(inspect.signature(torch.optim.Muon).parameters)[1:]


class Muon(Optimizer):
    """torch's Muon for the hidden layers' matrices and kernels, and AdamW for all else.

    AdamW gets the biases, norms and embeddings, and the output layer, which is the model's last
    `nn.Linear`.

    Args:
        params: parameters, or groups of them.
        model: their module.
        lr, weight_decay: for both. With `adjust_lr_fn="match_rms_adamw"`, AdamW's values suit Muon.
        betas: AdamW's.
        **options: those of `torch.optim.Muon`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        >>> [len(group["params"]) for group in Muon(model.parameters(), model).param_groups]
        [1, 3]
    """

    def __init__(
        self,
        params: Iterable[Any],
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.999),
        **options: Any,
    ) -> None:
        checked = torch.optim.Muon([torch.zeros(1, 1)], lr, weight_decay, **options).defaults
        listed, hidden = list(params), _hidden_weights(model)
        groups = [
            group | {"params": chosen, "muon": muon}
            for group in (listed if isinstance(listed[0], dict) else [{"params": listed}])
            for muon in (True, False)
            if (chosen := [p for p in group["params"] if (p in hidden) == muon])
        ]
        if not any(group["muon"] for group in groups):
            raise ValueError("the model trains no hidden matrix for Muon; use optimizer=adamw")
        super().__init__(groups, checked | {"betas": betas})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """torch's optimizers are made for each step, so that all state and settings are ours."""
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            if stepped := [p for p in group["params"] if p.grad is not None]:
                (self._muon_step if group["muon"] else self._adamw_step)(stepped, group)
        return loss

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        settings = {key: group[key] for key in ("lr", "betas", "weight_decay")}
        adamw = torch.optim.AdamW(parameters, **settings)
        adamw.state = self.state
        adamw.step()

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        matrices = [parameter.detach().flatten(1) for parameter in parameters]
        muon = torch.optim.Muon(matrices, **{key: group[key] for key in _MUON_KEYS})
        for parameter, matrix in zip(parameters, matrices, strict=True):
            # The momentum has the parameter's shape, so that it is saved and sharded like it.
            if not (state := self.state[parameter]):
                layout = torch.contiguous_format
                state["momentum_buffer"] = torch.zeros_like(parameter, memory_format=layout)
            state["momentum_buffer"] = state["momentum_buffer"].contiguous()
            muon.state[matrix]["momentum_buffer"] = state["momentum_buffer"].flatten(1)
            matrix.grad = parameter.grad.flatten(1)
        muon.step()
        for parameter, matrix in zip(parameters, matrices, strict=True):
            if not parameter.is_contiguous() and parameter.ndim > 2:  # flattening has copied it
                parameter.copy_(matrix.view(parameter.shape))


def _hidden_weights(model: nn.Module) -> set[nn.Parameter]:
    modules = list(model.modules())
    ends: list[nn.Module] = [m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    ends += [module for module in modules if isinstance(module, nn.Linear)][-1:]
    matrices = {
        parameter
        for module in modules
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 2 or (parameter.ndim > 2 and isinstance(module, _CONVOLUTIONS))
    }
    return matrices - {parameter for module in ends for parameter in module.parameters()}


def schedule_free(params: Iterable[Any], **options: Any) -> Optimizer:
    """Schedule-Free AdamW (Defazio et al., arXiv 2405.15682), from the `schedulefree` package.

    Args:
        params: parameters, or groups of them.
        **options: those of `schedulefree.AdamWScheduleFree`.

    Returns:
        An optimizer with `train()` and `eval()`.

    Example::

        python -m trainer optimizer=schedule_free
    """
    return require("schedulefree", extra="schedulefree").AdamWScheduleFree(params, **options)
