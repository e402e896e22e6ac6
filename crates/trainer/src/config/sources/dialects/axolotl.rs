//! Axolotl's recipes.

use serde_json::{Value, json};

use super::Rule::{Idle, Is, Lacks, Only, Switch, With};
use super::reading::{is_on, items, number, require_known, table, words};
use super::transformers::OTHER_PARALLELISM;
use super::trl::{FULL, cpo_defaults, revision};
use super::{Dialect, Reading, word};

pub(super) const DIALECT: Dialect = Dialect {
    name: "Axolotl",
    is_used_by: |has| {
        has("base_model") && ["datasets", "micro_batch_size", "sequence_len"].into_iter().any(has)
    },
    table: &[
        ("lora_model_dir", Is("adapter")),
        ("micro_batch_size", Is("per-device-train-batch-size")),
        ("sequence_len", Is("max-length")),
        ("sample_packing", Is("packing")),
        ("optimizer", Is("optim")),
        ("lr_scheduler", Is("lr-scheduler-type")),
        ("peft_use_dora", Is("use-dora")),
        ("peft_use_rslora", Is("use-rslora")),
        ("peft_init_lora_weights", Is("init-lora-weights")),
        ("peft_trainable_token_indices", Is("trainable-tokens")),
        ("peft_layers_to_transform", Is("lora-layers-to-transform")),
        ("peft_ensure_weight_tying", Is("ensure-weight-tying")),
        ("tokens", With(|reading, _| new_tokens(reading))),
        ("chat_template_jinja", Is("chat-template")),
        ("default_system_message", Is("system-prompt")),
        ("rl", With(method)),
        ("rl_beta dpo_beta orpo_alpha", Is("beta")),
        ("dpo_loss_weights", Is("loss-weights")),
        ("kto_desirable_weight", Is("desirable-weight")),
        ("kto_undesirable_weight", Is("undesirable-weight")),
        ("dpo_label_smoothing", Is("label-smoothing")),
        ("dpo_loss_type", Is("loss-type")),
        ("train_on_inputs", Switch("loss-on", "all", None)),
        ("use_tensorboard use_mlflow use_wandb", With(trackers)),
        ("wandb_name mlflow_run_name", Is("run-name")),
        ("bfloat16", Switch("dtype", "bf16", None)),
        ("float16", Switch("dtype", "f16", None)),
        ("float32", Switch("dtype", "f32", None)),
        ("datasets", With(|reading, list| datasets(reading, "dataset", list))),
        ("test_datasets", With(|reading, list| datasets(reading, "eval-dataset", list))),
        ("revision_of_model", With(revision)),
        ("val_set_size", With(held_out_share)),
        ("bf16", With(bf16)),
        ("batch_size", With(whole_batch)),
        ("gradient_checkpointing activation_offloading", With(recomputation)),
        ("lora_target_linear lora_target_modules", With(targets)),
        ("lora_rank_pattern", With(|reading, value| patterns(reading, "lora-rank-pattern", value))),
        ("lora_alpha_pattern", With(|reading, value| patterns(reading, "lora-alpha-pattern", value))),
        ("evals_per_epoch", With(|reading, count| per_epoch(reading, "eval", count))),
        ("saves_per_epoch", With(|reading, count| per_epoch(reading, "save", count))),
        (
            "cosine_min_lr_ratio",
            With(|reading, share| reading.set("lr-scheduler-kwargs", json!({"min_lr_rate": number(share)}))),
        ),
        ("excess_length_strategy", With(long_rows)),
        ("chat_template", With(template)),
        ("special_tokens", With(special_tokens)),
        ("plugins", With(plugins)),
        ("peft", With(peft)),
        ("trl bnb_config_kwargs", With(Reading::read_inside)),
        ("model_config overrides_of_model_config", With(model_config)),
        ("hub_model_id", With(upload)),
        ("adapter", Only("lora qlora", "that kind of adapter")),
        ("shuffle_merged_datasets", Only("true", "datasets that follow one another")),
        (
            "auto_resume_from_checkpoints batch_flattening chunked_cross_entropy* comet_* cut_cross_entropy \
             dataset_keep_in_memory dataset_prepared_path dataset_processes ddp do_causal_lm_eval dsv4_* \
             eval_causal_lm_metrics gemma4_hybrid_attn_impl dpo_padding_free dpo_use_liger_kernel \
             eager_attention eot_tokens embeddings_skip_upcast eval_max_new_tokens eval_sample_packing \
             eval_table_size experimental_skip_move_to_device experts_implementation flash_* flex_* \
             fused_attn_kernel gc_* gpu_memory_limit gradio_* hf_mlflow_log_artifacts hf_use_auth_token \
             include_tkps is_* liger_* lora_embedding_kernel lora_mlp_kernel lora_o_kernel lora_on_cpu \
             lora_qkv_kernel loss_watchdog_* max_memory mlflow_* model_type otel_* pad_to_sequence_len \
             profiler_* quantize_moe_experts sage_attention sample_packing_bin_size sample_packing_eff_est \
             sample_packing_group_size save_first_step sdp_attention strict swanlab_* tiled_mlp* \
             tokenizer_legacy tokenizer_save_jinja_files tokenizer_type tokenizer_use_fast use_comet \
             use_kernels use_otel_metrics use_scattermoe use_sonicmoe use_swanlab use_trackio \
             vllm xformers_attention",
            Idle,
        ),
        (
            "unfrozen_parameters",
            Lacks("parameters chosen by pattern; --lora-modules-to-save trains whole modules"),
        ),
        ("added_tokens_overrides resize_token_embeddings_to_32x", Lacks("renamed tokens or padded tables")),
        (
            "processor_type skip_prepare_dataset freeze_mm_modules image_*",
            Lacks("training on images or audio"),
        ),
        (
            "context_parallel_size dp_* expert_parallel_* sequence_parallel_degree tensor_parallel_size \
             use_ray ray_*",
            Lacks(OTHER_PARALLELISM),
        ),
        ("pretraining_dataset", Lacks("streamed data; list it under `datasets`, with the type completion")),
        (
            "tokenizer_config tokenizer_use_mistral_common base_model_config",
            Lacks("a tokenizer or config from outside the model"),
        ),
        ("gptq* fp8* qat model_quantization_config*", Lacks("that quantisation")),
        ("relora* jagged_restart_*", Lacks("ReLoRA")),
        ("loraplus_* lr_groups embedding_lr*", Lacks("several learning rates in one run")),
        ("reward_model process_reward_model ebft", Lacks("that method")),
        (
            "cosine_constant_lr_ratio curriculum_sampling dataset_exact_deduplication do_bench_eval \
             dpo_use_weighting eval_sequence_len fix_untrained_tokens lisa_* \
             llama4_linearized_experts lora_fan_in_fan_out lr_quadratic_warmup merge_lora min_sample_len \
             peft_layer_replication peft_layers_pattern push_dataset_to_hub sample_packing_sequentially use_eaft",
            Lacks("this option of Axolotl's"),
        ),
    ],
    defaults: "quantization=none max-length=512 truncation=drop per-device-train-batch-size=1 lr-scheduler-type=cosine \
               save-total-limit=4 output-dir=model-out",
    finish,
};

fn finish(reading: &mut Reading) {
    let is_given = |reading: &Reading, key| !reading.get(key).is_null();
    if !is_given(reading, "warmup_steps") {
        reading.default_to("warmup-ratio", 0.03);
    }
    if !is_given(reading, "save_steps") {
        reading.default_to("save-strategy", "epoch");
    }
    if is_on(&reading.get("early_stopping_patience")) {
        reading.default_to("load-best-model-at-end", true);
    }
    if !is_given(reading, "adapter") {
        reading.key = "adapter".into();
        reading.lack(&format!("{FULL}, so set it to lora or qlora"));
    }
}

/// Axolotl names two of DPO's losses as methods.
fn method(reading: &mut Reading, name: &Value) {
    match &*word(name) {
        loss @ ("ipo" | "simpo") => {
            reading.set("method", "dpo");
            reading.imply("loss-type", loss);
            if loss == "simpo" {
                cpo_defaults(reading);
            }
        }
        other => reading.set("method", other),
    }
}

pub(super) fn held_out_share(reading: &mut Reading, share: &Value) {
    if is_on(share) {
        reading.default_to("eval-split", word(share));
    }
}

fn bf16(reading: &mut Reading, value: &Value) {
    // `auto` is temper's default too.
    if value != "auto" {
        reading.imply("dtype", if is_on(value) { "bf16" } else { "f32" });
    }
}

/// Here it counts the examples of a whole step.
fn whole_batch(reading: &mut Reading, size: &Value) {
    match number(size) {
        Some(size) => {
            let batches = size / number(&reading.get("micro_batch_size")).unwrap_or(1.0);
            reading.imply("gradient-accumulation-steps", batches.floor());
        }
        None => reading.refuse("it must be a number"),
    }
}

/// Off is left to the memory that there is, since it changes no result.
fn recomputation(reading: &mut Reading, value: &Value) {
    if is_on(value) {
        let offloads = reading.key == "activation_offloading" || word(value).starts_with("offload");
        reading.set(if offloads { "offload-activations" } else { "gradient-checkpointing" }, true);
    }
}

/// Axolotl adapts both the linear layers and the named modules.
fn targets(reading: &mut Reading, _: &Value) {
    let named = reading.get("lora_target_modules");
    if !is_on(&reading.get("lora_target_linear")) {
        reading.pass("lora-target-modules", &named);
    } else if words(&named).iter().any(|name| name == "lm_head" || name == "embed_tokens") {
        reading.pass("lora-target-modules", &json!([vec!["all-linear".to_owned()], words(&named)].concat()));
    } else {
        reading.set("lora-target-modules", "all-linear");
    }
}

fn patterns(reading: &mut Reading, option: &str, value: &Value) {
    let pairs =
        table(value).map(|all| all.iter().map(|(name, size)| format!("{name}={}", word(size))).collect());
    reading.pass(option, &pairs.unwrap_or_else(|| value.clone()));
}

/// Axolotl turns the count into a share of the run.
fn per_epoch(reading: &mut Reading, kind: &str, count: &Value) {
    let Some(count) = number(count) else { return reading.refuse("it must be a number") };
    let share = 1.0 / (count * number(&reading.get("num_epochs")).unwrap_or(1.0));
    let has_data = ["val_set_size", "test_datasets"].iter().any(|key| is_on(&reading.get(key)));
    if share < 1.0 && (kind == "save" || has_data) {
        reading.imply(&format!("{kind}-strategy"), "steps");
        reading.imply(&format!("{kind}-steps"), share);
    }
}

fn long_rows(reading: &mut Reading, value: &Value) {
    match value.as_str() {
        Some("truncate") => reading.set("truncation", "right"),
        Some("raise") => reading.set("truncation", "error"),
        _ => reading.pass("truncation", value),
    }
}

/// A template's name, here and in LLaMA-Factory. Most name the one that a family of models comes with.
pub(super) fn template(reading: &mut Reading, name: &Value) {
    const GENERIC: [&str; 7] = ["alpaca", "default", "empty", "fewshot", "openchat", "vicuna", "zephyr"];
    match &*word(name) {
        "chatml" => reading.set("chat-template", "chatml"),
        "jinja" | "tokenizer_default" | "tokenizer_default_fallback_chatml" => {}
        name if GENERIC.contains(&name) => {
            let cause =
                format!("temper does not have the template `{name}`; give a Jinja file as --chat-template");
            reading.refuse_unless_set("chat-template", &cause);
        }
        name => reading.warn(&format!(
            "the model's own chat template is used for `{name}`; --chat-template gives another"
        )),
    }
}

fn new_tokens(reading: &mut Reading) {
    let lists = [&reading.get("special_tokens")["additional_special_tokens"], &reading.get("tokens")];
    let tokens: Vec<_> = lists.into_iter().filter(|list| !list.is_null()).flat_map(words).collect();
    if !tokens.is_empty() {
        reading.pass("add-tokens", &json!(tokens));
    }
}

fn trackers(reading: &mut Reading, _: &Value) {
    let mut asked = vec!["tensorboard", "mlflow", "wandb"];
    asked.retain(|name| is_on(&reading.get(&format!("use_{name}"))));
    if !asked.is_empty() {
        reading.pass("report-to", &asked.into());
    }
}

fn special_tokens(reading: &mut Reading, value: &Value) {
    if is_on(&value["additional_special_tokens"]) {
        reading.warn("they are added as ordinary tokens, which answers show");
        if !reading.has("tokens") {
            new_tokens(reading);
        }
    } else if ["bos_token", "eos_token"].iter().any(|name| is_on(&value[name])) {
        reading.warn("the tokenizer keeps its own, and an answer ends as the chat template ends a turn");
    } else {
        reading.ignore();
    }
}

/// Faster kernels and trackers change no result.
fn plugins(reading: &mut Reading, value: &Value) {
    const IDLE: [&str; 4] = ["CutCrossEntropyPlugin", "KernelsPlugin", "LigerPlugin", "SwanLabPlugin"];
    match words(value).iter().find(|name| !IDLE.iter().any(|idle| name.ends_with(idle))) {
        Some(name) => reading.lack(&format!("the plugin {name}")),
        None => reading.ignore(),
    }
}

fn peft(reading: &mut Reading, value: &Value) {
    if number(&value["loftq_config"]["loftq_bits"]) == Some(4.0) {
        reading.set("init-lora-weights", "loftq");
        reading.set("quantization", "nf4");
    } else if is_on(value) {
        reading.lack("anything here but LoftQ with 4 bits");
    }
}

/// A mixture's router loss is on in temper anyway.
fn model_config(reading: &mut Reading, value: &Value) {
    if *value != json!({"output_router_logits": true}) && is_on(value) {
        reading.lack("changes to a model's config; edit a copy of its config.json");
    }
}

/// Axolotl uploads the adapter whenever a repository is named.
fn upload(reading: &mut Reading, name: &Value) {
    reading.pass("hub-id", name);
    ["push", "push-adapter"].into_iter().for_each(|option| reading.imply(option, true));
}

fn datasets(reading: &mut Reading, option: &str, list: &Value) {
    let kinds: Vec<_> = items(list).iter().map(|entry| &entry["type"]).collect();
    if kinds.iter().any(|kind| *kind == "alpaca") {
        reading.warn(
            "`alpaca` rows get their ### headings, without the opening sentences that Axolotl adds; \
             a `type` table's `format` can give the whole prompt",
        );
    }
    let is_labelled = reading.get("rl") == "kto";
    reading.set_datasets(option, items(list).iter().map(|entry| dataset(entry, is_labelled)));
}

fn dataset(entry: &Value, is_labelled: bool) -> Result<Value, String> {
    require_known(
        entry,
        "path type name split data_files ds_type weight trust_remote_code field field_messages field_tools \
         field_chosen field_rejected message_field_role message_field_content message_property_mappings \
         roles roles_to_train train_on_eos train_on_eot",
    )?;
    // temper knows a turn's usual keys and roles without being told.
    let mappings = &entry["message_property_mappings"];
    for (value, usual) in [
        (&mappings["role"], "role from"),
        (&mappings["content"], "content value"),
        (&entry["message_field_role"], "role from"),
        (&entry["message_field_content"], "content value"),
        (&entry["roles"]["user"], "user human"),
        (&entry["roles"]["assistant"], "assistant gpt model"),
        (&entry["roles"]["system"], "system"),
        (&entry["roles_to_train"], "assistant gpt model"),
        (&entry["train_on_eos"], "turn"),
        (&entry["train_on_eot"], "turn"),
    ] {
        require_usual(value, usual)?;
    }
    let (mut path, mut files) = (&entry["path"], &entry["data_files"]);
    if let (true, [file]) = (["json", "csv", "parquet"].iter().any(|reader| path == reader), items(files)) {
        (path, files) = (file, &Value::Null);
    }
    Ok(json!({
        "path": path.as_str().ok_or("a dataset has no `path`")?,
        "config": entry["name"],
        "split": entry["split"],
        "data_files": files,
        "weight": entry["weight"],
        "columns": labelled_columns(entry).filter(|_| is_labelled).map_or_else(|| columns(entry), Ok)?,
        "ignore_columns": ["*"],
    }))
}

/// Refuses a name in a turn that is not among the `usual`.
pub(super) fn require_usual(value: &Value, usual: &str) -> Result<(), String> {
    match words(value).into_iter().find(|name| !usual.split(' ').any(|own| own == name)) {
        Some(name) => {
            Err(format!("temper cannot read turns with `{name}` in place of {}", usual.replace(' ', " or ")))
        }
        None => Ok(()),
    }
}

/// KTO's types are a template's name and a prompt's column. The model's own template is used.
fn labelled_columns(entry: &Value) -> Option<Value> {
    let (template, shape) = entry["type"].as_str()?.split_once('.')?;
    let prompt = match shape {
        _ if !["chatml", "llama3"].contains(&template) => return None,
        "argilla" => "instruction",
        "intel" => "question",
        "prompt_pairs" | "ultra" => "prompt",
        "argilla_chat" => return Some(json!({"messages": "completion"})),
        _ => return None,
    };
    Some(json!({"question": prompt, "answer": "completion"}))
}

/// What a dataset's `type` takes from a row. With none, rows are tokens already.
fn columns(entry: &Value) -> Result<Value, String> {
    let name = |table: &Value, key: &str, default: &str| table[key].as_str().unwrap_or(default).to_owned();
    let (kind, messages) = (&entry["type"], name(entry, "field_messages", "messages"));
    Ok(match kind.as_str() {
        Some("alpaca") => {
            let (task, input, answer) =
                ("### Instruction:\n{instruction}\n\n", "### Input:\n{input}\n\n", "### Response:\n");
            json!({"prompt": format!("{task}{input}{answer}||{task}{answer}"), "completion": "output"})
        }
        Some("completion") => json!({"text": name(entry, "field", "text")}),
        Some("chat_template") if entry["field_tools"].is_null() => json!({"messages": messages}),
        Some("chat_template") => json!({"messages": messages, "tools": entry["field_tools"]}),
        Some("chat_template.default") => json!({
            "messages": messages,
            "chosen": name(entry, "field_chosen", "chosen"),
            "rejected": name(entry, "field_rejected", "rejected"),
        }),
        Some("chat_template.argilla" | "chat_template.argilla_chat") => {
            json!({"chosen": "chosen", "rejected": "rejected"})
        }
        Some(other) => return Err(format!("temper does not have the dataset type `{other}`")),
        None if kind.is_null() => Value::Null,
        None => {
            require_known(
                kind,
                "system_prompt system_format field_instruction field_input field_output format \
                 no_input_format",
            )?;
            let system = name(kind, "system_prompt", "");
            let system = match &*system {
                "" => system,
                text => name(kind, "system_format", "{system}")
                    .replace("{system}", &text.replace('{', "{{").replace('}', "}}")),
            };
            let filled = |key, default| {
                let column = |text: String, field: &str| {
                    text.replace(
                        &format!("{{{field}}}"),
                        &format!("{{{}}}", name(kind, &format!("field_{field}"), field)),
                    )
                };
                ["instruction", "input"]
                    .into_iter()
                    .fold(system.clone() + &name(kind, key, default), column)
                    .replace('\\', r"\\")
            };
            let prompt =
                [filled("format", "{instruction} {input} "), filled("no_input_format", "{instruction} ")];
            json!({"prompt": prompt.join("||"), "completion": name(kind, "field_output", "output")})
        }
    })
}
