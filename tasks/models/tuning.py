"""Make a model faster in torch, without changing what it gives."""

from contextlib import suppress

import torch
from torch import Tensor, nn

_MOST_COLOURS = 4


class _Stem(nn.Conv2d):
    """A convolution of the picture itself, which stays in fp32 under bf16's autocast.

    It takes small differences of large values, and so would lose the most by rounding.
    """

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float()).bfloat16()


def tuned(
    model: nn.Module, autocast: torch.dtype | None, *, folds: bool = True, fp32_stem: bool = True
) -> nn.Module:
    model = _folded(model) if folds else model
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if (
        fp32_stem
        and autocast == torch.bfloat16
        and type(first) is nn.Conv2d
        and first.in_channels <= _MOST_COLOURS
    ):
        first.__class__ = _Stem
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if autocast and type(module) in (nn.Conv2d, nn.Linear):  # else each batch would cast them
            for name, weights in [*module.named_parameters(recurse=False)]:
                setattr(module, name, nn.Parameter(weights.detach().to(autocast), False))
    return model


def _folded(model: nn.Module) -> nn.Module:
    """Fold each batch norm into the convolution before it, if the model then gives the same."""
    if any(type(module) is nn.BatchNorm2d for module in model.modules()):
        from torch.fx.experimental.optimization import fuse

        with suppress(Exception), torch.no_grad():  # not every model can be traced
            folded, probe = fuse(model), torch.randn(1, 3, 64, 64)
            if torch.allclose(folded(probe), model(probe), rtol=1e-3, atol=1e-3):
                return folded
    return model
