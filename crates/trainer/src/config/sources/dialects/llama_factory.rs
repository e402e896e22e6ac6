//! LLaMA-Factory's recipes, and its `dataset_info.json`.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::super::read;
use super::Rule::{Idle, Is, Lacks, Only, Switch, With};
use super::axolotl::{self, held_out_share, require_usual};
use super::reading::{is_on, number, require_known, words};
use super::transformers::{OTHER_PARALLELISM, TOKEN};
use super::trl::{FULL, revision};
use super::{Dialect, Reading, Strength, word};

pub(super) const DIALECT: Dialect = Dialect {
    name: "LLaMA-Factory",
    is_used_by: |has| ["stage", "finetuning_type", "cutoff_len", "lora_target"].into_iter().any(has),
    table: &[
        ("adapter_name_or_path", Is("adapter")),
        ("cutoff_len", Is("max-length")),
        ("lora_rank", Is("lora-r")),
        ("default_system", Is("system-prompt")),
        ("moe_aux_loss_coef", Is("router-aux-loss-coef")),
        ("early_stopping_steps", Is("early-stopping-patience")),
        ("pref_beta", Is("beta")),
        ("kto_chosen_weight", Is("desirable-weight")),
        ("kto_rejected_weight", Is("undesirable-weight")),
        ("pref_ftx", Is("sft-weight")),
        ("dpo_label_smoothing", Is("label-smoothing")),
        ("train_on_prompt", Switch("loss-on", "all", None)),
        ("mask_history", Switch("loss-on", "last-assistant", None)),
        ("disable_shuffling", Switch("shuffle", "false", None)),
        ("neat_packing", Switch("packing", "true", None)),
        ("pure_bf16", Switch("dtype", "bf16", None)),
        ("model_revision", With(revision)),
        ("stage", With(stage)),
        ("pref_loss", With(loss)),
        ("quantization_bit", With(bits)),
        (
            "lora_target",
            With(|reading, names| {
                reading.pass(
                    "lora-target-modules",
                    &if names == "all" { json!("all-linear") } else { names.clone() },
                )
            }),
        ),
        ("template", With(template)),
        ("val_size", With(held_out_share)),
        ("dataset", With(|reading, names| datasets(reading, "dataset", names))),
        ("eval_dataset", With(|reading, names| datasets(reading, "eval-dataset", names))),
        (
            "max_samples",
            With(|reading, rows| reading.push("train-limit", words(rows), Strength::ForOtherData)),
        ),
        // Read along with the datasets.
        ("dataset_dir interleave_probs", With(|_, _| {})),
        ("finetuning_type", Only("lora", FULL)),
        ("quantization_method", Only("bnb bitsandbytes", "that quantisation")),
        ("quantization_type", Only("nf4", "FP4")),
        ("mix_strategy", Only("concat interleave_under", "a mixture that repeats rows")),
        (
            "buffer_size cache_dir compute_accuracy data_shared_file_system disable_gradient_checkpointing \
             double_quantization enable_liger_kernel enable_torch_profiler eval_on_each_dataset flash_attn \
             freeze_multi_modal_projector freeze_vision_tower ignore_pad_token_for_loss image_* \
             include_effective_tokens_per_second plot_loss preprocessing_batch_size print_param_status \
             profiler_* swanlab_* upcast_layernorm upcast_lmhead_output use_fast_tokenizer use_reentrant_gc \
             use_swanlab use_unsloth use_unsloth_gc use_v1_kernels video_*",
            Idle,
        ),
        ("additional_target", Is("lora-modules-to-save")),
        ("add_tokens add_special_tokens new_special_tokens", With(new_tokens)),
        ("resize_vocab", Idle),
        ("new_special_tokens_config", Lacks("tokens that start from descriptions")),
        ("hf_hub_token", Lacks(TOKEN)),
        ("ray_* use_mca use_megatron_bridge use_hyper_parallel", Lacks(OTHER_PARALLELISM)),
        ("loraplus_*", Lacks("several learning rates in one run")),
        ("pissa_*", Lacks("PiSSA")),
        ("use_kt kt_*", Lacks("KTransformers")),
        (
            "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon",
            Lacks("optimisers other than AdamW"),
        ),
        ("ppo_* reward_model* pref_bco_weight", Lacks("that method")),
        ("ref_model*", Lacks("a reference other than the starting model")),
        ("export_*", Lacks("an export in a recipe; use `temper export`")),
        (
            "create_new_adapter freeze_language_model mixture_of_depths predict_with_generate \
             preserve_thinking rope_scaling shift_attn split_special_tokens tokenized_path tool_format \
             train_from_scratch use_asft_loss use_dft_loss use_eaft_loss use_llama_pro",
            Lacks("this option of LLaMA-Factory's"),
        ),
    ],
    defaults: "quantization=none lora-r=8 learning-rate=5e-5 num-train-epochs=3 logging-steps=500 save-steps=500 \
               save-total-limit=0 truncation=right",
    finish,
};

fn finish(reading: &mut Reading) {
    reading.default_to("lora-alpha", 2.0 * number(&reading.get("lora_rank")).unwrap_or(8.0));
    if is_on(&reading.get("push_to_hub")) {
        reading.default_to("push-adapter", true);
    }
}

fn stage(reading: &mut Reading, value: &Value) {
    match &*word(value) {
        "pt" => reading.default_to("packing", true),
        "dpo" if reading.get("pref_loss") == "orpo" => reading.set("method", "orpo"),
        method @ ("sft" | "dpo" | "kto") => reading.set("method", method),
        other => reading.refuse_unless_set(
            "method",
            &format!("temper does not have `{other}`; it has pt, sft, dpo and kto"),
        ),
    }
}

fn loss(reading: &mut Reading, name: &Value) {
    if name == "orpo" {
        reading.warn(
            "as in TRL, ORPO's cross-entropy is a mean over the tokens of the prompts and the chosen answers",
        );
    } else {
        reading.pass("loss-type", name);
    }
}

fn bits(reading: &mut Reading, value: &Value) {
    match &*word(value) {
        "4" => reading.set("quantization", "nf4"),
        "8" => reading.set("quantization", "int8"),
        _ => reading.refuse_unless_set("quantization", "temper quantises to 4 or 8 bits"),
    }
}

fn template(reading: &mut Reading, name: &Value) {
    if word(name).ends_with("_nothink") {
        reading.imply("enable-thinking", false);
    }
    axolotl::template(reading, name);
}

/// A list, which is usually written with commas.
fn listed(value: &Value) -> Vec<String> {
    words(value)
        .join(",")
        .split(',')
        .map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty())
        .collect()
}

fn datasets(reading: &mut Reading, option: &str, names: &Value) {
    let (folder, names) = (reading.get("dataset_dir"), listed(names));
    let folder = folder.as_str().unwrap_or("data");
    let catalogue = match folder {
        "ONLINE" => Ok(names.iter().map(|name| (name.clone(), json!({"hf_hub_url": name}))).collect()),
        _ if folder.starts_with("REMOTE:") => Err("`dataset_dir` must be a local folder or ONLINE".into()),
        _ => read::json(&Path::new(folder).join("dataset_info.json")).map_err(|fault| {
            let remedy = format!("run in LLaMA-Factory's folder, set `dataset_dir`, or give --{option}");
            format!("its names are looked up in {fault}; {remedy}")
        }),
    };
    let is_interleaved = option == "dataset" && reading.get("mix_strategy") == "interleave_under";
    let shares = listed(&reading.get("interleave_probs"));
    let (limit, is_raw_text) = (number(&reading.get("max_samples")), reading.get("stage") == "pt");
    let source = |(index, name): (usize, &String)| {
        let entry = catalogue.as_ref().map_err(String::clone)?.get(name);
        let entry = entry.ok_or_else(|| format!("{folder}/dataset_info.json has no `{name}`"))?;
        let mut source = dataset(entry, folder, is_raw_text).map_err(|cause| format!("{name}: {cause}"))?;
        source["limit"] =
            json!(limit.into_iter().chain(number(&entry["num_samples"])).map(|rows| rows as u64).min());
        if is_interleaved {
            let share = shares.get(index).map_or(Ok(1.0 / names.len() as f64), |share| share.parse());
            source["fraction"] = json!(share.map_err(|_| "`interleave_probs` must be numbers")?);
        }
        Ok(source)
    };
    reading.set_datasets(option, names.iter().enumerate().map(source));
}

fn dataset(entry: &Value, folder: &str, is_raw_text: bool) -> Result<Value, String> {
    require_known(
        entry,
        "file_name hf_hub_url ms_hub_url om_hub_url file_sha1 formatting ranking subset split folder \
         num_samples columns tags",
    )?;
    let path = match (entry["hf_hub_url"].as_str(), entry["file_name"].as_str()) {
        (Some(name), _) => name.into(),
        (None, Some(file)) => Path::new(folder).join(file),
        (None, None) => return Err("it has no `file_name` or `hf_hub_url`".into()),
    };
    for (tag, usual) in [
        ("role_tag", "from role"),
        ("content_tag", "value content"),
        ("user_tag", "human user"),
        ("assistant_tag", "gpt assistant"),
        ("system_tag", "system"),
        ("observation_tag", "observation tool"),
        ("function_tag", "function_call function"),
    ] {
        require_usual(&entry["tags"][tag], usual)?;
    }
    Ok(json!({
        "path": path,
        "config": entry["subset"],
        "split": entry["split"],
        "data_files": entry["folder"].as_str().map(|inner| format!("{inner}/*")),
        "columns": columns(entry, is_raw_text)?,
        "ignore_columns": ["*"],
    }))
}

/// An entry that lists any columns has only those.
fn columns(entry: &Value, is_raw_text: bool) -> Result<Map<String, Value>, String> {
    let usual =
        json!({"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"});
    let named = entry.get("columns").unwrap_or(&usual);
    if ["images", "videos", "audios"].iter().any(|kind| is_on(&named[kind])) {
        return Err("temper does not train on images, video or audio".into());
    }
    let mut fields = match entry["formatting"].as_str().unwrap_or("alpaca") {
        "alpaca" if is_raw_text => vec![("text", "prompt")],
        "alpaca" => vec![("question", "prompt"), ("answer", "response"), ("history", "history")],
        "sharegpt" | "openai" => vec![("messages", "messages")],
        other => return Err(format!("temper does not have the formatting `{other}`")),
    };
    fields.extend([("system", "system"), ("tools", "tools"), ("label", "kto_tag")]);
    if is_on(&entry["ranking"]) {
        fields.retain(|(field, _)| *field != "answer");
        fields.extend([("chosen", "chosen"), ("rejected", "rejected")]);
    }
    let found = fields.into_iter().filter(|(_, key)| named[key].is_string());
    let mut columns: Map<_, _> = found.map(|(field, key)| (field.to_owned(), named[key].clone())).collect();
    if let Some((question, input)) = columns.get_mut("question").zip(named["query"].as_str()) {
        let task = word(question);
        *question = format!("{{{task}}}\n{{{input}}}||{{{input}}}||{{{task}}}").into();
    }
    Ok(columns)
}

/// Each key has a list, or names between commas.
fn new_tokens(reading: &mut Reading, _: &Value) {
    let lists = ["add_tokens", "add_special_tokens", "new_special_tokens"].map(|key| reading.get(key));
    if lists[1..].iter().any(is_on) {
        reading.warn("special tokens are added as ordinary ones, which answers show");
    }
    let listed: Vec<_> = lists.iter().filter(|list| is_on(list)).flat_map(words).collect();
    let tokens: Vec<_> = listed.iter().flat_map(|names| names.split(',')).map(str::trim).collect();
    if !tokens.is_empty() {
        reading.pass("add-tokens", &json!(tokens));
    }
}
