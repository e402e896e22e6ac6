//! LoRA layers over frozen dense or NF4 weights, and PEFT's adapter files.
