#!/usr/bin/env python3
"""Times TRL from a file of chats to a tokenised dataset with assistant masks, and prints JSON."""

import argparse
import json
import os
import tempfile
import time
from typing import Any

import datasets
import transformers
import trl


def prepare(model: str, path: str, processes: int, folder: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # The trainer wants a model, which has no part in the preparation.
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stand_in = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = trl.SFTConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        report_to="none",
        max_length=2048,
        assistant_only_loss=True,
        dataset_num_proc=processes if processes > 1 else None,
    )
    start = time.perf_counter()
    rows = datasets.Dataset.from_json(path, cache_dir=folder)
    prepared = trl.SFTTrainer(stand_in, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    labels = [len(row) - row.count(-100) for batch in prepared.iter(4096) for row in batch["labels"]]
    return {"seconds": seconds, "processes": processes, "supervised_tokens": sum(labels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(prepare(args.model, args.dataset, args.processes, folder)))


if __name__ == "__main__":
    datasets.disable_progress_bars()
    main()
