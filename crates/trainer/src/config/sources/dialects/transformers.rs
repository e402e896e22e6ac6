//! transformers' `TrainingArguments`, and the names that scripts over it give to the common settings.

use serde_json::Value;

use super::Rule::{Idle, IdleSwitch, Is, Lacks, Only, Switch, With};
use super::reading::{is_on, words};
use super::{Reading, Table, boolean, word};

pub(super) const OTHER_PARALLELISM: &str =
    "DeepSpeed and FSDP; use --nproc-per-node, with --shard-weights if the model fits on no one card";
pub(super) const TOKEN: &str = "a token in a recipe; set HF_TOKEN in the environment";

pub(super) const TABLE: Table = &[
    ("activation_checkpointing", Is("gradient-checkpointing")),
    ("base_model", Is("model")),
    ("sft_dir", Is("dataset")),
    ("eval_batch_size per_device_eval_batch", Is("per-device-eval-batch-size")),
    ("per_device_train_batch", Is("per-device-train-batch-size")),
    ("grad_accum", Is("gradient-accumulation-steps")),
    ("max_seq_len max_seq_length", Is("max-length")),
    ("num_epochs", Is("num-train-epochs")),
    ("target_modules", Is("lora-target-modules")),
    ("train_seed", Is("seed")),
    ("bf16", Switch("dtype", "bf16", Some("f32"))),
    ("fp16", Switch("dtype", "f16", None)),
    ("use_4bit load_in_4bit", Switch("quantization", "nf4", Some("none"))),
    ("no_4bit", Switch("quantization", "none", None)),
    ("load_8bit load_in_8bit", Switch("quantization", "int8", None)),
    ("use_cpu no_cuda", Switch("device", "cpu", None)),
    ("torch_dtype", With(weights_type)),
    ("report_to", With(trackers)),
    ("resume_from_checkpoint", With(resumption)),
    ("train_sampling_strategy", With(sampling)),
    (
        "auto_find_batch_size average_tokens_across_devices batch_eval_metrics bf16_full_eval \
         dataloader_in_order dataloader_persistent_workers dataloader_pin_memory ddp_find_unused_parameters \
         disable_tqdm do_eval enable_jit_checkpoint eval_do_concat_batches eval_use_gather_object \
         fp16_full_eval full_determinism group_by_length hub_always_push include_tokens_per_second \
         log_on_each_node logging_first_step logging_nan_inf_filter low_cpu_mem_usage no_compile \
         overwrite_cache overwrite_output_dir prediction_loss_only remove_unused_columns save_on_each_node \
         save_only_model save_safetensors skip_memory_metrics tf32 torch_compile trust_remote_code \
         use_cache use_liger use_liger_kernel",
        IdleSwitch,
    ),
    (
        "accelerator_config activation_checkpointing_kwargs attn_implementation \
         dataloader_multiprocessing_context dataloader_num_workers dataloader_prefetch_factor debug \
         ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_static_graph \
         device_map eval_accumulation_steps gradient_checkpointing_kwargs hub_strategy include_for_metrics \
         include_num_input_tokens_seen length_column_name liger_kernel_config local_rank log_level \
         log_level_replica logging_strategy preprocessing_num_workers project torch_compile_* \
         torch_empty_cache_steps trackio_* wandb_*",
        Idle,
    ),
    ("do_train", Only("true", "a run that does not train, but `temper eval`")),
    ("hub_revision", Only("main", "uploads to a branch")),
    ("do_predict", Lacks("predictions after a run; use `temper generate --prompts`")),
    ("deepspeed fsdp fsdp_* parallelism_config", Lacks(OTHER_PARALLELISM)),
    ("hub_token", Lacks(TOKEN)),
    ("eval_delay", Lacks("a delay before the first evaluation")),
    ("ignore_data_skip", Lacks("a resumption that starts the data again")),
    ("label_smoothing_factor", Lacks("label smoothing of the cross-entropy")),
    ("optim_args optim_target_modules", Lacks("optimisers other than AdamW")),
];

/// There `bf16` and `fp16` decide what is computed in, whatever the weights were loaded as.
pub(super) fn weights_type(reading: &mut Reading, value: &Value) {
    if value != "auto" {
        reading.imply("dtype", word(value).trim_start_matches("torch."));
    }
}

/// A tracker changes no result, and `metrics.jsonl` has what it would get.
fn trackers(reading: &mut Reading, value: &Value) {
    const ABSENT: &str = "azure_ml clearml codecarbon comet_ml dagshub dvclive flyte neptune swanlab trackio";
    let (absent, own): (Vec<_>, Vec<_>) =
        words(value).into_iter().partition(|name| ABSENT.split(' ').any(|other| other == name));
    reading.idle.extend(absent.iter().map(|name| format!("{}: {name}", reading.key)));
    // Nothing leaves the machine unless it is named.
    let own: Vec<_> = own.iter().map(|name| if name == "all" { "tensorboard" } else { name }).collect();
    if !own.is_empty() {
        reading.pass("report-to", &own.into());
    }
}

fn resumption(reading: &mut Reading, value: &Value) {
    if is_on(value) && boolean(&word(value)).is_none() {
        reading.lack(
            "a choice of checkpoint; the same command resumes a run, and --adapter starts from another's",
        );
    }
}

fn sampling(reading: &mut Reading, value: &Value) {
    match value.as_str() {
        Some("sequential") => reading.set("shuffle", false),
        Some("group_by_length") => reading.ignore(),
        _ => reading.only(value, "random", "that order of examples"),
    }
}
