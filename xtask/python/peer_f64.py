"""The Python stack in f64, which tells rounding from a fault where a model magnifies f32's errors."""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import torch

import peer


class Widened(torch.overrides.TorchFunctionMode):
    """transformers casts to f32 in norms, softmaxes, the delta rule and the loss. Here those go to f64."""

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()})


def load_model(args: argparse.Namespace) -> Any:
    """bitsandbytes has no f64, so its weights are decoded as they are in f32."""
    model = peer.load_model(args, trainable=True)
    for module in model.modules():
        packed = getattr(module, "base_layer", None)
        if isinstance(packed, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
            module.base_layer = torch.nn.Linear(packed.in_features, packed.out_features, bias=False)
            module.base_layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            module.base_layer.bias = packed.bias
    # TRL would hold the adapter of a quantised model in bf16.
    model.get_base_model().is_loaded_in_4bit = False
    model.set_experts_implementation("eager")
    return model.to(torch.float64)


def train(options: list[str]) -> list[dict[str, float]]:
    """Each step's log, for the options of `peer.py train`."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        args = peer.parse_args(["train", *options, "--gradient-checkpointing", "false", "--output-dir", out])
        trainer = peer.build_trainer(args, load_model(args))
        with Widened():
            trainer.train()
    steps: list[dict[str, float]] = trainer.state.log_history[:-1]
    return steps
