//! LoRA and QLoRA fine-tuning: configuration, devices, optimisers and loops.
