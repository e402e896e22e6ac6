#!/usr/bin/env python3
"""Quantises a model's linear weights with temper and with bitsandbytes, and counts the differences."""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import bitsandbytes.functional as bnb
import safetensors.torch
import torch

STATE_KEYS = ["absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.bitsandbytes__nf4"]


def quantize_with_temper(program: Path, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        safetensors.torch.save_file(weights, source)
        subprocess.run([program, source, result], check=True, stdout=subprocess.DEVNULL)
        return dict(safetensors.torch.load(result.read_bytes()))


def compare(name: str, weight: torch.Tensor, ours: dict[str, torch.Tensor]) -> dict[str, int]:
    packed, state = bnb.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
    our_state = bnb.QuantState.from_dict({key: ours[f"{name}.{key}"] for key in STATE_KEYS}, device="cpu")
    decoded = bnb.dequantize_4bit(ours[name], our_state)
    for found, theirs in [(ours[name], packed), (ours[f"{name}.decoded"], weight), (decoded, weight)]:
        # Broadcasting would hide a wrong shape.
        if found.shape != theirs.shape:
            raise SystemExit(f"{name}: shape {found.shape} where bitsandbytes has {theirs.shape}")
    changed_bits = ours[name] ^ packed
    return {
        "tensors": 1,
        "weights": weight.numel(),
        "stored_bytes": sum(ours[name + key].nbytes for key in ("", ".absmax", ".nested_absmax")),
        "different_nibbles": int((changed_bits >> 4).count_nonzero() + (changed_bits & 15).count_nonzero()),
        "different_values": int((decoded != ours[f"{name}.decoded"]).sum()),
        "blocks": state.absmax.numel(),
        "different_absmax_codes": int((our_state.absmax != state.absmax).sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of safetensors files")
    parser.add_argument("quantize", type=Path, help="nf4-quant's `quantize` example")
    args = parser.parse_args()

    counts: Counter[str] = Counter()
    for shard in sorted(args.model.glob("*.safetensors")):
        tensors = safetensors.torch.load_file(shard)
        weights = {name: tensor.float() for name, tensor in tensors.items() if name.endswith("_proj.weight")}
        ours = quantize_with_temper(args.quantize, weights) if weights else {}
        for name, weight in weights.items():
            counts.update(compare(name, weight, ours))
    if not counts:
        raise SystemExit(f"{args.model} has no safetensors file with linear weights")
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
