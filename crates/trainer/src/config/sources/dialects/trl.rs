//! TRL's options, and those that alignment-handbook and open-r1 add to them.

use serde_json::{Value, json};

use super::super::HEADINGS;
use super::Rule::{Idle, IdleSwitch, Is, Lacks, Only, Switch, With};
use super::reading::{is_on, items, number, require_known, table, words};
use super::transformers::weights_type;
use super::{Dialect, Reading, Strength, Table, word};

pub(super) const FULL: &str = "training of all weights; it trains an adapter";

pub(super) const TABLE: Table = &[
    ("dataset_name dataset_id_or_path", Is("dataset")),
    ("chat_template_path", Is("chat-template")),
    ("assistant_only_loss", Switch("loss-on", "assistant", None)),
    ("completion_only_loss", With(completion_only)),
    ("dataset_text_field", With(|reading, name| column(reading, "text", name))),
    (
        "dataset_prompt_column",
        With(|reading, name| reading.imply("columns", format!("question={}", word(name)))),
    ),
    ("truncation_mode", With(truncation)),
    ("model_init_kwargs", With(Reading::read_inside)),
    ("dataset_kwargs", With(dataset_kwargs)),
    ("loss_type", With(loss)),
    ("reward_funcs", With(rewards)),
    ("reward_weights", With(reward_weights)),
    ("generation_kwargs", With(Reading::read_inside)),
    (
        "eos_token",
        With(|reading, _| {
            reading.warn("an answer ends with the token that the chat template ends a turn with")
        }),
    ),
    (
        "dataset_streaming disable_dropout ds3_gather_for_generation eval_packing ignore_bias_buffers \
         log_completions log_multimodal log_unique_prompts padding_free precompute_ref_log_probs \
         shuffle_dataset streaming use_bnb_nested_quant bnb_4bit_use_double_quant use_liger_loss \
         use_logits_to_keep use_peft use_transformers_* use_vllm",
        IdleSwitch,
    ),
    (
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage cache_implementation dataset_batch_size \
         dataset_num_proc hub_model_revision num_completions_to_print overwrite_hub_revision \
         pad_to_multiple_of pad_token precompute_ref_batch_size transformers_continuous_batching_config \
         vllm_*",
        Idle,
    ),
    // These tune what another key turns on, and that key is refused.
    (
        "code_eval_* code_language code_provider cosine_max_* cosine_min_value_* discopop_tau \
         e2b_router_url entropy_coef_* entropy_target f_alpha_divergence_coef ioi_provider \
         max_completion_len morph_router_url parallel_code_exec_per_proc ref_model_mixup_alpha \
         ref_model_sync_steps repetition_max_penalty repetition_n_grams sapo_* soft_punish_cache vespo_*",
        Idle,
    ),
    ("bnb_4bit_quant_type", Only("nf4", "FP4")),
    ("lora_task_type", Only("CAUSAL_LM", "other kinds of model")),
    ("packing_strategy", Only("bfd ffd bfd_split", "packs that cut examples in two")),
    ("f_divergence_type", Only("reverse_kl", "other divergences")),
    ("multi_objective_aggregation", Only("sum_then_normalize", "other ways to join rewards")),
    ("top_entropy_quantile", Only("1", "a mask by entropy")),
    ("use_bias_correction_kl", Only("true", "the uncorrected KL estimate")),
    ("generation_batch_size steps_per_generation", Lacks("rollouts of another size than one step's")),
    ("seq_kd", Lacks("a teacher that writes during training; `temper synth` writes the data first")),
    ("teacher_model_init_kwargs", With(teacher_settings)),
    ("sync_ref_model", Lacks("a moving reference")),
    ("reward_model_name_or_path", Lacks("reward models; one of --reward-funcs can run one")),
    ("benchmarks callbacks push_to_hub_revision", Lacks("callbacks")),
    ("env", Lacks("variables in a recipe; set them in the shell")),
    (
        "cast_lm_head_to_fp32 delta entropy_coef ld_alpha reward_clip_range \
         num_generations_eval off_policy_mask_threshold use_adaptive_entropy \
         use_weighting",
        Lacks("this option of TRL's"),
    ),
];

pub(super) const DIALECT: Dialect = Dialect {
    name: "TRL",
    is_used_by: |has| {
        let has_headings = HEADINGS.split(' ').any(|heading| heading != "adapter" && has(heading));
        has("model_name_or_path") && !has("dataset") && !has_headings
    },
    table: &[
        ("dtype", With(weights_type)),
        ("model_revision", With(revision)),
        ("use_peft", Only("true", FULL)),
        ("datasets", With(|reading, list| reading.set_datasets("dataset", items(list).iter().map(dataset)))),
        ("test_split_size", Is("eval-split")),
        ("dataset_mixture", With(mixture)),
        ("dataset_mixer", With(mixer)),
        // Read along with other keys.
        ("dataset_splits dataset_test_split", With(|_, _| {})),
        ("alpha", Lacks("AlphaPO's reward")),
        ("generate_during_eval", Idle),
        (
            "top_k",
            With(|reading, count| {
                reading.set("top-k", number(count).map_or(word(count), |count| count.max(0.0).to_string()))
            }),
        ),
    ],
    defaults: "quantization=none num-train-epochs=3 max-length=1024 logging-steps=10 save-steps=500 save-total-limit=0",
    finish,
};

/// Several trainers have a `beta`, and only the name of their script or of their output tells them from DPO.
fn named_method(reading: &Reading) -> Option<&'static str> {
    let output = word(&reading.get("output_dir")).to_lowercase();
    let last = output.rsplit(|c: char| !c.is_alphanumeric()).find_map(|part| {
        ["sft", "dpo", "grpo", "kto", "orpo", "cpo", "simpo"].into_iter().find(|name| *name == part)
    });
    last.filter(|_| reading.has("beta"))
}

/// `RLOOTrainer` has nearly the keys of `GRPOTrainer`, so its recipe is known by its name too.
fn is_rloo(reading: &Reading) -> bool {
    let output = word(&reading.get("output_dir")).to_lowercase();
    let is_named = output.split(|c: char| !c.is_alphanumeric()).any(|part| part == "rloo");
    !reading.has("loss_type") && (is_named || reading.has("normalize_advantages"))
}

/// TRL's command names the method, so a recipe shows it only by its keys.
fn method(reading: &Reading) -> String {
    let has_any = |keys: &str| keys.split(' ').any(|key| reading.has(key));
    let loss = words(&reading.get("loss_type"));
    if reading.has("method") {
        word(&reading.get("method"))
    } else if has_any("teacher_model_name_or_path teacher_model") {
        "distill".into()
    } else if has_any("desirable_weight undesirable_weight")
        || loss == ["kto"]
        || loss == ["apo_zero_unpaired"]
    {
        "kto".into()
    } else if let Some(name @ ("kto" | "orpo")) =
        named_method(reading).filter(|_| !reading.has("reward_funcs"))
    {
        name.into()
    } else if has_any(
        "reward_funcs reward reward_command num_generations max_completion_length normalize_advantages",
    ) {
        "grpo".into()
    } else if has_any("beta rpo_alpha cpo_alpha simpo_gamma label_smoothing")
        || loss.iter().any(|name| !["nll", "chunked_nll", "dft"].contains(&&**name))
    {
        "dpo".into()
    } else {
        "sft".into()
    }
}

fn finish(reading: &mut Reading) {
    reading.default_to("method", method(reading));
    let is_cpo =
        reading.has("cpo_alpha") || reading.has("simpo_gamma") || reading.get("loss_type") == "simpo";
    let named = named_method(reading).filter(|name| !reading.has("method") && *name != "dpo");
    if let Some(name) = named.filter(|name| ["kto", "orpo", "cpo", "simpo"].contains(name)) {
        reading.key = "output_dir".into();
        reading.warn(&format!("this is taken for a recipe of {name}, by its name; `method` says otherwise"));
    }
    if method(reading) == "dpo" && (is_cpo || matches!(named, Some("cpo" | "simpo"))) {
        if named == Some("simpo") {
            reading.default_to("loss-type", "simpo");
        }
        cpo_defaults(reading);
    }
    if is_rloo(reading) {
        reading.default_to("grpo:loss-type", "rloo");
        reading.default_to("grpo:beta", 0.05);
        reading.default_to("grpo:num-generations", 2);
    }
    if method(reading) == "distill" {
        distillation_defaults(reading);
    }
    for (option, value) in [
        ("sft:learning-rate", "2e-5"),
        ("sft:loss-on", "completion"),
        ("dpo:learning-rate", "1e-6"),
        ("kto:learning-rate", "1e-6"),
        ("orpo:learning-rate", "1e-6"),
        ("grpo:learning-rate", "1e-6"),
        ("grpo:max-completion-length", "512"),
    ] {
        reading.default_to(option, value);
    }
    if reading.has("max_length") && reading.get("max_length").is_null() {
        // There null means no limit.
        reading.imply("max-length", 1 << 20);
    }
    if is_on(&reading.get("push_to_hub")) {
        let folder = word(&reading.get("output_dir"));
        reading.default_to("push-adapter", true);
        folder
            .rsplit('/')
            .find(|name| !["", "null"].contains(name))
            .inspect(|name| reading.default_to("hub-id", name));
    }
    let evaluates = ["eval_strategy", "evaluation_strategy"].iter().any(|key| is_on(&reading.get(key)));
    if evaluates && reading.has("dataset_name") {
        let split = reading.get("dataset_test_split");
        reading.default_to("dataset-test-split", split.as_str().unwrap_or("test"));
    }
    if reading.has("use_peft") {
        reading.default_to("lora-dropout", 0.05);
        reading.default_to("lora-target-modules", "q_proj,v_proj");
    } else {
        reading.key = "use_peft".into();
        reading.warn(
            "without it TRL trains all weights. temper trains an adapter, \
             which usually needs ten times the learning rate",
        );
    }
}

/// Those of TRL's `GKDTrainer` if the recipe has one of its own keys, and else of its `DistillationTrainer`.
fn distillation_defaults(reading: &mut Reading) {
    let is_gkd = ["lmbda", "max_new_tokens", "seq_kd"].iter().any(|key| reading.has(key));
    let options = ["lmbda", "beta", "temperature", "max-completion-length", "learning-rate"];
    let values = if is_gkd { [0.5, 0.5, 0.9, 128.0, 2e-5] } else { [1.0, 1.0, 1.0, 512.0, 1e-6] };
    options.into_iter().zip(values).for_each(|(option, value)| reading.default_to(option, value));
    reading.default_to("teacher-quantization", "none");
    if is_gkd {
        reading.default_to("loss-on", "last-assistant");
    } else if reading.has("temperature") {
        reading.default_to("distill-temperature", word(&reading.get("temperature")));
    }
}

/// The teacher computes in the student's type.
fn teacher_settings(reading: &mut Reading, value: &Value) {
    let idle = ["attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "use_cache"];
    match table(value).filter(|keys| keys.keys().all(|key| idle.contains(&key.as_str()))) {
        Some(_) => reading.ignore(),
        None => reading.lack("these options; it has teacher_model_revision and teacher_quantization"),
    }
}

/// Those of TRL's `CPOTrainer`, which is where it has SimPO.
pub(super) fn cpo_defaults(reading: &mut Reading) {
    reading.default_to("reference-free", true);
    reading.default_to("sft-weight", 1);
}

/// `main` is the default, which recipes give for local folders too.
pub(super) fn revision(reading: &mut Reading, name: &Value) {
    if name != "main" {
        reading.pass("revision", name);
    }
}

fn completion_only(reading: &mut Reading, value: &Value) {
    if !is_on(value) {
        reading.imply("loss-on", "all");
    }
}

/// TRL reads other shapes of row whatever the text's column is called, so the usual name says nothing.
fn column(reading: &mut Reading, field: &str, name: &Value) {
    if name != field {
        reading.imply("columns", format!("{field}={}", word(name)));
    }
}

fn truncation(reading: &mut Reading, value: &Value) {
    match value.as_str() {
        Some("keep_start") => reading.set("truncation", "right"),
        Some("keep_end") => reading.set("truncation", "left"),
        _ => reading.refuse("it must be keep_start or keep_end"),
    }
}

/// The two that old recipes turn off are off for chats anyway.
fn dataset_kwargs(reading: &mut Reading, value: &Value) {
    match table(value).filter(|keys| !keys.values().any(is_on)) {
        Some(_) => reading.ignore(),
        None => reading.lack("these options; it tokenises rows as their template says"),
    }
}

/// SFT's two names for the cross-entropy say nothing.
fn loss(reading: &mut Reading, value: &Value) {
    if !matches!(&words(value).join(",")[..], "nll" | "chunked_nll") {
        reading.pass("loss-type", value);
    }
}

/// The built-in reward that stands for one of `reward_funcs`, and needs no Python.
fn built_in_reward(reading: &Reading, name: &str) -> Option<&'static str> {
    match name {
        "accuracy" => Some("numeric"),
        // Outside a recipe, as in a run's own settings, it is TRL's function.
        "accuracy_reward" if reading.has("reward_funcs") => Some("numeric"),
        // open-r1's: a think block and then an answer block, each tag on a line of its own.
        "format" => Some(r"regex:(?ms)\A<think>\n.*\n</think>\n<answer>\n.*\n</answer>$"),
        "tag_count" => Some("tag_count"),
        _ => None,
    }
}

fn rewards(reading: &mut Reading, value: &Value) {
    let (mut built_in, mut functions) = (Vec::new(), Vec::new());
    for name in words(value) {
        let is_function = name.contains(['.', '(']) || name.ends_with("_reward");
        match built_in_reward(reading, &name) {
            Some(own) => built_in.push(own.to_owned()),
            // What `trl grpo` gives it.
            None if name == "get_soft_overlong_punishment" => {
                functions.push(format!("{name}(max_completion_len=1280, soft_punish_cache=256)"));
            }
            None if is_function => functions.push(name),
            None => {
                let cause =
                    format!("temper has no reward like `{name}`; name it as FILE.py:NAME, or give --reward");
                reading.refuse_unless_set("reward", &cause);
            }
        }
    }
    for (option, names) in [("reward", built_in), ("reward-funcs", functions)] {
        if !names.is_empty() {
            reading.push(option, names, Strength::Given);
        }
    }
}

/// temper has those of the built-in rewards first.
fn reward_weights(reading: &mut Reading, value: &Value) {
    let (names, mut weights) =
        (words(&reading.get("reward_funcs")), Vec::from_iter(words(value).into_iter().enumerate()));
    weights.sort_by_key(|(place, _)| {
        names.get(*place).and_then(|name| built_in_reward(reading, name)).is_none()
    });
    reading.push("reward-weights", weights.into_iter().map(|(_, weight)| weight).collect(), Strength::Given);
}

/// An entry of TRL's `datasets`, or of a `dataset_mixture`.
fn dataset(entry: &Value) -> Result<Value, String> {
    require_known(entry, "path id name config data_files split columns fraction weight")?;
    let either = |keys: [&str; 2]| keys.into_iter().map(|key| &entry[key]).find(|value| !value.is_null());
    let (mut path, mut files) =
        (either(["path", "id"]).ok_or("a dataset has no `path`")?, &entry["data_files"]);
    // These name a reader, and the file is elsewhere.
    if ["json", "csv", "parquet", "text", "arrow"].iter().any(|reader| path == reader) {
        let [file] = items(files) else {
            return Err("give each of `data_files` a dataset of its own".into());
        };
        (path, files) = (file, &Value::Null);
    }
    Ok(json!({
        "path": path,
        "config": either(["name", "config"]).filter(|name| *name != "default"),
        "data_files": files,
        "split": entry["split"],
        "ignore_columns": is_on(&entry["columns"]).then_some(["*"]),
        "fraction": entry["fraction"],
        "weight": number(&entry["weight"]).filter(|weight| *weight != 1.0),
    }))
}

fn mixture(reading: &mut Reading, value: &Value) {
    let known = require_known(value, "datasets test_split_size seed").err().map(Err);
    reading.set_datasets("dataset", items(&value["datasets"]).iter().map(dataset).chain(known));
    if is_on(&value["test_split_size"]) {
        reading.default_to("eval-split", word(&value["test_split_size"]));
    }
}

/// alignment-handbook's older form: each dataset's share, and splits that are known by their names.
fn mixer(reading: &mut Reading, value: &Value) {
    let Some(shares) = value.as_object() else { return reading.refuse("it must give each dataset's share") };
    let splits = Some(words(&reading.get("dataset_splits"))).filter(|splits| !splits.is_empty());
    let splits = splits.unwrap_or_else(|| vec!["train".into(), "test".into()]);
    for (option, kind) in [("dataset", "train"), ("eval-dataset", "test")] {
        let own = splits.iter().filter(|split| split.contains(kind)).flat_map(|split| {
            shares.iter().map(move |(name, share)| {
                dataset(&json!({"id": name, "split": split, "weight": (kind == "train").then_some(share)}))
            })
        });
        reading.set_datasets(option, own);
    }
}
