//! Recipes of TRL, alignment-handbook, open-r1, Axolotl and LLaMA-Factory, and config files for other commands.

mod common;

use std::fs;
use std::time::{Duration, Instant};

use common::{Scratch, assert_near, fixtures};
use serde_json::{Value, json};

/// Writes a file, in which `@` stands for the scratch folder.
fn write(scratch: &Scratch, name: &str, text: &str) {
    fs::write(scratch.path(name), text.replace('@', &scratch.path("").display().to_string())).unwrap();
}

fn write_rows(scratch: &Scratch, name: &str, rows: impl IntoIterator<Item = Value>) {
    fs::write(scratch.path(name), rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
        .unwrap();
}

/// Trains on `recipe.yaml`, checks the settings that the run recorded, and returns what it said.
#[track_caller]
fn assert_runs(scratch: &Scratch, recipe: &str, flags: &str, expected: Value) -> String {
    write(scratch, "recipe.yaml", recipe);
    let (_, said) =
        scratch.succeed(&format!("train @recipe.yaml --device cpu --output-dir @out --overwrite {flags}"));
    let settings: Value =
        serde_json::from_slice(&fs::read(scratch.path("out/training_config.json")).unwrap()).unwrap();
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&settings[name], value, "{name}\n{said}");
    }
    said
}

/// The tokens and labels that `temper data` gives.
#[track_caller]
fn examples(scratch: &Scratch, args: &str) -> Vec<[Value; 2]> {
    let (out, _) = scratch.succeed(&format!("data {args} --json"));
    let example = |line| {
        serde_json::from_str(line).map(|row: Value| ["input_ids", "labels"].map(|key| row[key].clone()))
    };
    let all: Vec<_> = out.lines().map(|line| example(line).unwrap()).collect();
    assert!(!all.is_empty());
    all
}

fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

#[test]
fn a_trl_recipe_runs_as_it_is_with_one_notice() {
    let (scratch, recipe) = (
        Scratch::new(),
        "
model_name_or_path: qwen3
model_revision: main
torch_dtype: bfloat16
bf16: true
attn_implementation: sdpa
use_peft: true
load_in_4bit: true
bnb_4bit_quant_type: nf4
lora_task_type: CAUSAL_LM
lora_r: 4
dataset_name: chats.jsonl
dataset_train_split: train
dataset_test_split: test
eval_strategy: 'no'
assistant_only_loss: true
gradient_checkpointing_kwargs: {use_reentrant: false}
optim: paged_adamw_32bit
learning_rate: 1.0e-3
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.5
logging_steps: 1
max_steps: 2
report_to: [neptune, tensorboard]
run_name: trial
push_to_hub: false
",
    );
    let expected = json!({
        "method": "sft", "dtype": "bf16", "quantization": "nf4", "loss_on": "assistant", "optim": "adamw_torch",
        "report_to": ["tensorboard"], "run_name": "trial", "max_length": 1024, "lora_dropout": 0.05, "lora_target_modules": ["q_proj,v_proj"],
    });
    let said = assert_runs(&scratch, recipe, "", expected);
    let notices: Vec<_> = said.lines().filter(|line| line.contains("change no result")).collect();
    assert!(notices.len() == 1 && notices[0].contains("report_to: neptune"), "{said}");
    assert_near(&scratch.lines("out/metrics.jsonl")[1]["learning_rate"], &json!(7.5e-4), 1e-12);

    write(&scratch, "subset.yaml", &recipe.replace("chats.jsonl", "owner/set\ndataset_config: long"));
    assert_eq!(examples(&scratch, "@subset.yaml --dataset chats.jsonl"), examples(&scratch, "@recipe.yaml"));

    scratch.succeed("train @out/training_config.json --output-dir @again");
    assert!(scratch.adapter_bytes("again") == scratch.adapter_bytes("out"));
}

#[test]
fn trl_learns_all_of_a_chat_but_only_a_completion() {
    let scratch = Scratch::new();
    let turn = |role, text| json!([{"role": role, "content": text}]);
    write_rows(&scratch, "chat.jsonl", [chat("Tea?", "Please.")]);
    write_rows(&scratch, "plain.jsonl", [json!({"prompt": "Tea?", "completion": " Please."})]);
    write_rows(
        &scratch,
        "turns.jsonl",
        [json!({"prompt": turn("user", "Tea?"), "completion": turn("assistant", "Please.")})],
    );
    for (file, loss_on) in [("chat", "all"), ("plain", "assistant"), ("turns", "assistant")] {
        write(
            &scratch,
            "recipe.yaml",
            &format!("model_name_or_path: qwen3\nuse_peft: true\ndataset_name: @{file}.jsonl"),
        );
        let flags = format!("--model qwen3 --dataset @{file}.jsonl --loss-on {loss_on}");
        assert_eq!(examples(&scratch, "@recipe.yaml"), examples(&scratch, &flags), "{file}");
    }
}

#[test]
fn a_handbook_recipe_has_its_mixture_its_template_and_its_method() {
    let (scratch, recipe) = (
        Scratch::new(),
        r#"
model_name_or_path: qwen3
use_peft: true
chat_template: "{% for m in messages %}{{ m.role }}> {{ m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}assistant> {% endif %}"
dataset_mixture:
  datasets:
    - {id: pairs.jsonl, config: default, split: train, columns: [prompt, chosen, rejected], weight: 0.5}
  test_split_size: 2
  seed: 0
beta: 0.2
loss_type: [sigmoid, sft]
loss_weights: [1.0, 0.5]
do_eval: true
eval_strategy: steps
logging_steps: 2
max_steps: 4
per_device_train_batch_size: 1
"#,
    );
    let expected = json!({
        "method": "dpo", "learning_rate": 1e-6, "quantization": "none", "loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5], "eval_split": 2.0, "eval_steps": 2.0,
    });
    assert_runs(&scratch, recipe, "--sample-answers 0", expected);
    assert!(
        fs::read_to_string(scratch.path("out/adapter/chat_template.jinja"))
            .unwrap()
            .contains("{{ m.role }}> ")
    );
    let pairs = fs::read_to_string(fixtures().join("pairs.jsonl")).unwrap().lines().count();
    assert_eq!(examples(&scratch, "@recipe.yaml --eval-dataset pairs.jsonl").len(), pairs / 2);
}

#[test]
fn each_tool_names_the_methods_in_its_own_way() {
    let scratch = Scratch::new();
    let mut judged = [chat("Tea?", "Please."), chat("Coffee?", "No.")];
    judged.iter_mut().zip([true, false]).for_each(|(row, label)| row["good"] = label.into());
    write_rows(&scratch, "judged.jsonl", judged);
    write_rows(
        &scratch,
        "plain.jsonl",
        [true, false].map(|label| json!({"prompt": "Tea?", "completion": label, "label": label})),
    );
    let catalogue = json!({
        "judged": {"file_name": "judged.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages", "kto_tag": "good"}},
        "pairs": {
            "file_name": fixtures().join("pairs.jsonl"), "formatting": "sharegpt", "ranking": true,
            "columns": {"messages": "prompt", "chosen": "chosen", "rejected": "rejected"},
        },
    });
    fs::write(scratch.path("dataset_info.json"), catalogue.to_string()).unwrap();

    let trl = "model_name_or_path: qwen3\nuse_peft: true\ndataset_name: pairs.jsonl";
    let axolotl = "base_model: qwen3\nadapter: lora\nmicro_batch_size: 2";
    let pairs = "datasets: [{path: pairs.jsonl, type: chat_template.default, field_messages: prompt}]";
    let factory = "model_name_or_path: qwen3\nfinetuning_type: lora\ndataset_dir: @";
    for (recipe, expected) in [
        (
            format!("{trl}\ndesirable_weight: 1.2"),
            json!({"method": "kto", "desirable_weight": 1.2, "learning_rate": 1e-6}),
        ),
        (format!("{trl}\nbeta: 0.3\noutput_dir: small-orpo"), json!({"method": "orpo", "beta": 0.3})),
        (
            format!("{trl}\nloss_type: simpo\ncpo_alpha: 0"),
            json!({"method": "dpo", "loss_type": "simpo", "sft_weight": 0.0}),
        ),
        (
            format!("{trl}\nbeta: 0.3\noutput_dir: small-cpo"),
            json!({"reference_free": true, "sft_weight": 1.0}),
        ),
        (
            format!("{trl}\nteacher_model_name_or_path: llama\nmax_new_tokens: 2"),
            json!({"method": "distill", "teacher_model": "llama", "lmbda": 0.5, "beta": 0.5, "distill_temperature": 1.0}),
        ),
        (
            format!("{trl}\nteacher_model_name_or_path: llama\nmax_completion_length: 2\ntemperature: 2"),
            json!({"lmbda": 1.0, "beta": 1.0, "distill_temperature": 2.0, "teacher_quantization": "none"}),
        ),
        (format!("{axolotl}\n{pairs}\nrl: orpo\norpo_alpha: 0.2"), json!({"method": "orpo", "beta": 0.2})),
        (
            format!("{axolotl}\n{pairs}\nrl: simpo\nsimpo_gamma: 1"),
            json!({"loss_type": "simpo", "simpo_gamma": 1.0, "sft_weight": 1.0}),
        ),
        (
            format!(
                "{axolotl}\ndatasets: [{{path: @plain.jsonl, type: chatml.ultra}}]\nrl: kto\nkto_undesirable_weight: 1.1"
            ),
            json!({"method": "kto", "undesirable_weight": 1.1}),
        ),
        (
            format!("{factory}\nstage: kto\ndataset: judged\nkto_chosen_weight: 1.3"),
            json!({"method": "kto", "desirable_weight": 1.3}),
        ),
        (format!("{factory}\nstage: dpo\ndataset: pairs\npref_loss: orpo"), json!({"method": "orpo"})),
        (
            format!("{factory}\nstage: dpo\ndataset: pairs\npref_loss: simpo"),
            json!({"loss_type": "simpo", "sft_weight": 0.0}),
        ),
    ] {
        assert_runs(&scratch, &recipe, "--max-steps 1", expected);
    }
}

#[test]
fn an_open_r1_recipe_has_its_rewards_and_its_prompt_column() {
    let (scratch, recipe) = (
        Scratch::new(),
        "
model_name_or_path: qwen3
dataset_name: @sums.jsonl
dataset_prompt_column: problem
system_prompt: Think first.
reward_funcs: [accuracy, format, tag_count]
reward_weights: [1.0, 0.5, 0.5]
use_vllm: true
vllm_device: auto
log_completions: true
num_generations: 2
per_device_train_batch_size: 2
max_completion_length: 4
max_steps: 1
",
    );
    write_rows(
        &scratch,
        "sums.jsonl",
        [json!({"problem": "Halve 3.", "solution": r"$\boxed{\frac{3}{2}}$"})],
    );
    let said = assert_runs(&scratch, recipe, "", json!({"method": "grpo", "learning_rate": 1e-6}));
    let line = &scratch.lines("out/completions.jsonl")[0];
    assert!(
        line["prompt"].as_str().unwrap().contains("Halve 3.") && said.contains("TRL trains all weights"),
        "{said}"
    );
    assert!(line["rewards"].as_object().unwrap().keys().eq(["numeric", "regex", "tag_count"]));
}

#[test]
fn an_axolotl_recipe_has_axolotls_meanings_and_defaults() {
    let (scratch, recipe) = (Scratch::new(), "
base_model: qwen3
model_type: AutoModelForCausalLM
load_in_8bit: false
strict: false
datasets:
  - path: @tasks.jsonl
    type: alpaca
  - path: @talks.jsonl
    type: chat_template
    field_messages: talk
    message_property_mappings: {role: from, content: value}
  - path: @notes.jsonl
    type: {system_prompt: 'Notes. ', field_instruction: topic, field_output: note, no_input_format: '{instruction}:'}
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_target_linear: true
wandb_project:
micro_batch_size: 2
batch_size: 4
num_epochs: 2
optimizer: adamw_torch_8bit
learning_rate: 0.001
bf16: auto
val_set_size: 0
evals_per_epoch: 4
saves_per_epoch: 2
flash_attention: true
special_tokens:
  pad_token: <|endoftext|>
");
    let task = |input| json!({"instruction": "Shout.", "input": input, "output": "HEY"});
    write_rows(&scratch, "tasks.jsonl", [task("hey"), task("")]);
    write_rows(
        &scratch,
        "talks.jsonl",
        [json!({"talk": [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Please."}]})],
    );
    write_rows(&scratch, "notes.jsonl", [json!({"topic": "Rain", "input": "", "note": "wet"})]);
    let expected = json!({
        "quantization": "none", "max_length": 512, "truncation": "drop", "lr_scheduler_type": "cosine", "warmup_ratio": 0.03,
        "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2.0, "save_steps": 0.25,
        "eval_steps": null, "optim": "adamw_8bit", "lora_target_modules": ["all-linear"], "adapter": null,
    });
    assert_runs(&scratch, recipe, "", expected);

    let plain = |prompt, completion| json!({"prompt": prompt, "completion": completion});
    write_rows(
        &scratch,
        "same.jsonl",
        [
            plain("### Instruction:\nShout.\n\n### Input:\nhey\n\n### Response:\n", "HEY"),
            plain("### Instruction:\nShout.\n\n### Response:\n", "HEY"),
            chat("Tea?", "Please."),
            plain("Notes. Rain:", "wet"),
        ],
    );
    assert_eq!(examples(&scratch, "@recipe.yaml"), examples(&scratch, "--model qwen3 --dataset @same.jsonl"));
}

#[test]
fn a_llama_factory_recipe_finds_its_data_in_the_catalogue() {
    let (scratch, recipe) = (
        Scratch::new(),
        "
model_name_or_path: qwen3
stage: sft
do_train: true
finetuning_type: lora
quantization_bit: 4
lora_rank: 2
lora_target: all
dataset_dir: @
dataset: tasks, talks
template: chatml
cutoff_len: 200
max_samples: 2
overwrite_cache: true
plot_loss: true
ddp_timeout: 600
resume_from_checkpoint: null
",
    );
    let task = |input| json!({"instruction": "Shout.", "input": input, "output": "HEY"});
    write_rows(&scratch, "tasks.jsonl", [task("hey"), task(""), task("beyond the limit")]);
    write_rows(
        &scratch,
        "talks.jsonl",
        [json!({"talk": [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Please."}]})],
    );
    let catalogue = json!({
        "tasks": {"file_name": "tasks.jsonl"},
        "talks": {"file_name": "talks.jsonl", "formatting": "sharegpt", "columns": {"messages": "talk"}},
        "photos": {"file_name": "talks.jsonl", "formatting": "sharegpt", "columns": {"messages": "talk", "images": "images"}},
    });
    write(&scratch, "dataset_info.json", &catalogue.to_string());
    let expected = json!({
        "quantization": "nf4", "lora_r": 2, "lora_alpha": 4.0, "learning_rate": 5e-5, "num_train_epochs": 3.0,
        "max_length": 200, "chat_template": "chatml", "train_limit": null,
    });
    assert_runs(&scratch, recipe, "", expected);
    write_rows(
        &scratch,
        "same.jsonl",
        [chat("Shout.\nhey", "HEY"), chat("Shout.", "HEY"), chat("Tea?", "Please.")],
    );
    let same = examples(&scratch, "--model qwen3 --chat-template chatml --dataset @same.jsonl");
    assert_eq!(examples(&scratch, "@recipe.yaml"), same);

    write(&scratch, "recipe.yaml", &recipe.replace("tasks, talks", "photos,absent"));
    ["photos: temper does not train on images", "has no `absent`"]
        .iter()
        .for_each(|cause| scratch.fail("data @recipe.yaml", 2, cause));
    assert_eq!(examples(&scratch, "@recipe.yaml --dataset @same.jsonl"), same[..2]);
}

#[test]
fn all_faults_come_in_one_message_and_a_flag_can_mend_one() {
    let scratch = Scratch::new();
    write(
        &scratch,
        "a.yaml",
        "
model_name_or_path: qwen3
use_peft: false
deepspeed: zero3.json
hub_token: hunter2
bnb_4bit_quant_type: fp4
optim: lion_8bit
lora_r: 0
weight_decay: -1
warmup_stpes: 3
",
    );
    write(&scratch, "b.toml", "micro_batch_size = 2\noverwrite_data = true");
    let said = |flags| {
        String::from_utf8(scratch.run(&format!("train @a.yaml @b.toml --dataset chats.jsonl {flags}")).stderr)
            .unwrap()
    };
    let all = said("");
    for words in [
        "have 10 faults",
        "`use_peft`: temper does not have training of all weights",
        "`deepspeed`",
        "HF_TOKEN",
        "FP4",
        "lion_8bit",
        "a.yaml: `lora_r`: ",
        "a.yaml: `weight_decay`: -1 is not allowed",
        "did you mean `warmup_steps`?",
        "did you mean `per_device_train_batch_size`?",
    ] {
        assert!(all.contains(words), "{words}\n{all}");
    }
    assert!(
        !all.contains("hunter2")
            && !all.contains("`overwrite`")
            && said("--optim adamw").contains("have 9 faults"),
        "{all}"
    );
    let typed = String::from_utf8(scratch.run("train --micro_batch_size 2").stderr).unwrap();
    assert!(
        typed.contains("--per-device-train-batch-size") && !typed.contains("micro-batch-tokens"),
        "{typed}"
    );
}

#[test]
fn a_yaml_file_past_a_limit_is_refused_quickly() {
    let scratch = Scratch::new();
    let aliases = format!("a: &a {}\nb: [{}]", "x".repeat(400_000), "*a,".repeat(100_000));
    for (text, cause) in [
        ("[".repeat(200_000), "4096 opening brackets"),
        (format!("a: {}", "{\"]\": ".repeat(50_000)), "4096 opening brackets"),
        (aliases, "aliases written out"),
        ("- ".repeat(100_000), "recursion limit"),
    ] {
        fs::write(scratch.path("a.yaml"), text).unwrap();
        let start = Instant::now();
        scratch.fail("plan @a.yaml", 1, cause);
        assert!(start.elapsed() < Duration::from_secs(20), "{cause}");
    }
}

#[test]
fn other_commands_take_a_runs_config_file_or_its_folder() {
    let scratch = Scratch::new();
    let config = "model = 'qwen3'\ndevice = 'cpu'\noutput_dir = '@run'\nmax_steps = 2\nlr = 1e-2\nseed = 5\neval_split = 4\n\
                  [[dataset]]\npath = 'chats.jsonl'\nlimit = 12";
    write(&scratch, "c.toml", config);
    scratch.succeed("train --overwrite @c.toml");
    let metrics = scratch.lines("run/metrics.jsonl");
    let last = &metrics.iter().rfind(|line| line["eval_loss"].is_number()).unwrap()["eval_loss"];
    assert_near(&scratch.json("eval --json @c.toml")["loss"], last, 1e-9);
    let whole = scratch.json("eval --adapter @run/adapter --device cpu --dataset chats.jsonl --json");
    assert_eq!(scratch.json("eval @c.toml --dataset chats.jsonl --json")["loss"], whole["loss"]);

    let answer = |args: &str| scratch.succeed(&format!("generate {args} --max-new-tokens 6")).0;
    assert_eq!(answer("@c.toml Hello"), answer("--adapter @run --device cpu Hello"));

    write(&scratch, "e.toml", "adapter = '@run'\noutput_dir = '@second'\ndevice = 'cpu'\nformat = 'merged'");
    scratch.succeed("export @c.toml --output-dir @first");
    scratch.succeed("export --config @e.toml");
    let weights = |name: &str| fs::read(scratch.path(name).join("model.safetensors")).unwrap();
    assert!(weights("first") == weights("second"));
}

#[test]
fn plan_takes_a_bare_config_with_a_dataset() {
    let scratch = Scratch::new();
    fs::copy(fixtures().join("qwen3/config.json"), scratch.path("config.json")).unwrap();
    let plan =
        |model| scratch.json(&format!("plan --model {model} --dataset chats.jsonl --memory 8GiB --json"));
    assert_eq!(plan("qwen3/config.json"), plan("qwen3"));
    assert_eq!(plan("@config.json"), scratch.json("plan --model qwen3 --memory 8GiB --json"));
}

#[test]
fn neftune_changes_training_alone_and_is_the_same_when_split_or_resumed() {
    let scratch = Scratch::new();
    let train = |name: &str, more: &str| {
        let common =
            "--device cpu --model qwen3 --dataset chats.jsonl --dtype f32 --lr-scheduler-type constant";
        scratch.succeed(&format!(
            "train {common} --eval-split 2 --sample-answers 0 --max-steps 2 --output-dir @{name} {more}"
        ));
        scratch.lines(&format!("{name}/metrics.jsonl"))
    };
    let first =
        |lines: &[Value], key: &str| lines.iter().find(|line| line[key].is_number()).unwrap()[key].clone();
    let (quiet, noisy) = (train("quiet", "--lr 0"), train("noisy", "--lr 0 --neftune_noise_alpha 5"));
    assert!(
        first(&quiet, "loss") != first(&noisy, "loss")
            && first(&quiet, "eval_loss") == first(&noisy, "eval_loss")
    );
    let split =
        train("split", "--lr 0 --neftune-noise-alpha 5 --micro-batch-tokens 1 --gradient-checkpointing");
    ["loss", "grad_norm"].iter().for_each(|key| assert_near(&first(&split, key), &first(&noisy, key), 1e-5));

    train("whole", "--neftune-noise-alpha 5");
    train("resumed", "--neftune-noise-alpha 5 --max-steps 1");
    train("resumed", "--neftune-noise-alpha 5");
    assert!(scratch.adapter_bytes("resumed") == scratch.adapter_bytes("whole"));
}
