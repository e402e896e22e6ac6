//! A fine-tune from a base model to its exports, judged by the answers that it gives.

mod common;

use std::fs;

use common::{Scratch, copy_fixture, edit, read_json};
use serde_json::{Value, json};

const ANIMALS: [(&str, &str); 4] = [("cat", "A"), ("dog", "B"), ("owl", "C"), ("bee", "D")];
const TRAIN: &str = "train --device cpu --dataset @train.jsonl --output-dir @run --lr 1e-2 --max-steps 60";
const SCORE: &str = "--score exact --max-completion-length 6";

fn write_rows(scratch: &Scratch, file: &str, rows: impl IntoIterator<Item = Value>) {
    fs::write(scratch.path(file), rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
        .unwrap();
}

/// A task that a tiny model can learn whole: each animal has a letter.
fn task() -> Scratch {
    let scratch = Scratch::new();
    let row = |index: usize| {
        let (animal, letter) = ANIMALS[index % 4];
        json!({"question": format!("{} {animal}", index / 4), "answer": letter})
    };
    write_rows(&scratch, "train.jsonl", (0..40).map(row));
    // The last two of these are labelled wrongly.
    let mut rows: Vec<_> = (0..8).map(row).collect();
    rows[6..].iter_mut().for_each(|row| row["answer"] = json!("Z"));
    write_rows(&scratch, "test.jsonl", rows);
    scratch
}

/// `@base` has the template's `<|im_end|>`, token 2, and stops only at `<|endoftext|>`, token 0.
fn make_base(scratch: &Scratch) {
    copy_fixture(scratch, "qwen3", "base");
    for file in ["base/config.json", "base/generation_config.json"] {
        edit(scratch, file, |config| config["eos_token_id"] = json!(0));
    }
    edit(scratch, "base/tokenizer_config.json", |config| config["eos_token"] = json!("<|endoftext|>"));
}

/// Changes the bf16 bytes of each of `@base`'s tensors whose name has `ending`.
fn edit_tensors(scratch: &Scratch, ending: &str, change: impl Fn(&mut [u8])) {
    let mut file = fs::read(scratch.path("base/model.safetensors")).unwrap();
    let length = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let (header, data) = file[8..].split_at_mut(length);
    let header: Value = serde_json::from_slice(header).unwrap();
    for (_, tensor) in header.as_object().unwrap().iter().filter(|(name, _)| name.ends_with(ending)) {
        let [start, end] = [0, 1].map(|side| tensor["data_offsets"][side].as_u64().unwrap() as usize);
        change(&mut data[start..end]);
    }
    fs::write(scratch.path("base/model.safetensors"), file).unwrap();
}

/// Gives token 2 the row of token 1, as if neither had ever occurred.
fn forget_markers(scratch: &Scratch) {
    edit_tensors(scratch, "embed_tokens.weight", |table| table.copy_within(128..256, 256));
}

fn evaluate(scratch: &Scratch, options: &str) -> Value {
    scratch.json(&format!("eval --json --device cpu --wrong-rows @wrong.jsonl {SCORE} {options}"))
}

fn score(scratch: &Scratch, options: &str) -> f64 {
    evaluate(scratch, &format!("--dataset @train.jsonl {options}"))["scores"]["exact"].as_f64().unwrap()
}

/// The token with which the adapter ends its answer.
fn last_token(scratch: &Scratch) -> u32 {
    let mut options = trainer::ModelOptions::default();
    (options.adapter, options.device) = (Some(scratch.path("run/adapter")), trainer::DeviceChoice::Cpu);
    let model = trainer::Trainer::load(&options, |_| {}).unwrap();
    let prompt =
        trainer::Prompt::new(model.tokenizer().prompt(&[trainer::Message::user("3 owl")]).unwrap(), 0);
    let answer = model.sample(&[prompt], &Default::default()).unwrap().concat().remove(0);
    assert_eq!(answer.text, "C");
    *answer.tokens.last().unwrap()
}

#[test]
fn a_score_counts_right_answers_beside_the_base_and_lists_the_wrong_rows() {
    let scratch = task();
    scratch.succeed(&format!("{TRAIN} --model qwen3"));
    let found = evaluate(&scratch, "--adapter @run/adapter --dataset @test.jsonl --score regex:^[AB]$");
    assert_eq!((&found["scores"], &found["stopped"]), (&json!({"exact": 0.75, "regex": 0.5}), &json!(1.0)));
    assert_eq!(found["base"], json!({"scores": {"exact": 0.0, "regex": 0.0}, "stopped": 0.0}));

    evaluate(&scratch, "--adapter @run/adapter --dataset @test.jsonl");
    let wrong = scratch.lines("wrong.jsonl");
    let pairs: Vec<_> = wrong.iter().map(|row| json!([row["expected"], row["answer"]])).collect();
    assert_eq!(json!(pairs), json!([["Z", "C"], ["Z", "D"]]));
    assert!(wrong[0]["row"].as_str().unwrap().contains("test.jsonl:7"), "{}", wrong[0]);

    let eval = "eval --model qwen3 --dataset @test.jsonl";
    scratch.fail(&format!("{eval} --score exact --wrong-rows @train.jsonl"), 2, "is some other file");
    scratch.fail(&format!("{eval} --score exakt"), 2, "--score");
    scratch.fail(&format!("{eval} --wrong-rows @new.jsonl"), 2, "needs --score");
    scratch.fail(&format!("{TRAIN} --model qwen3 --score exact"), 2, "needs held-out data");
}

#[test]
fn a_run_scores_before_its_first_step_and_keeps_the_checkpoint_that_scores_best() {
    let scratch = task();
    let (_, said) = scratch.succeed(&format!(
        "{TRAIN} --model qwen3 --eval-dataset @test.jsonl {SCORE} --eval-steps 5 --load-best-model-at-end"
    ));
    assert!(!said.contains("no effect"), "{said}");
    let mut lines = scratch.lines("run/metrics.jsonl");
    assert_eq!((&lines[0]["step"], &lines[0]["eval_scores/exact"]), (&json!(0), &json!(0.0)));
    lines.retain(|line| line["eval_scores/exact"] == 0.75);
    let loss = |line: &&Value| line["eval_loss"].as_f64().unwrap();
    let best = lines.iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap();

    let report = read_json(&scratch.path("run/run_metrics.json"));
    assert_eq!(
        (&report["adapter_step"], &report["evaluation"]["scores"]["exact"]),
        (&best["step"], &json!(0.75))
    );
    assert_eq!(report["evaluation"]["base"]["scores"]["exact"], 0.0);
    assert_eq!(
        scratch.lines("run/wrong_rows.jsonl").iter().filter(|row| row["step"] == best["step"]).count(),
        2
    );
    scratch.succeed("report @run --output @page.html");
    assert!(
        fs::read_to_string(scratch.path("page.html"))
            .unwrap()
            .contains("<td>exact</td><td>0.000</td><td>0.750 at")
    );
}

#[test]
fn the_adapter_that_a_run_starts_from_can_be_its_best() {
    let scratch = task();
    scratch.succeed(&format!("{TRAIN} --model qwen3"));
    write_rows(
        &scratch,
        "bad.jsonl",
        (0..8).map(|row| json!({"question": format!("{row} cat"), "answer": "Z"})),
    );
    let (_, said) = scratch.succeed(&format!(
        "{TRAIN} --adapter @run/adapter --output-dir @spoilt --max-steps 20 --eval-steps 20 --eval-dataset @test.jsonl {SCORE} \
         --load-best-model-at-end"
    ).replace("@train.jsonl", "@bad.jsonl"));
    assert!(said.contains("did not improve the held-out exact"), "{said}");
    assert_eq!(read_json(&scratch.path("spoilt/run_metrics.json"))["adapter_step"], 0);
    assert!(scratch.adapter_bytes("spoilt") == scratch.adapter_bytes("run"));
}

#[test]
fn a_base_model_learns_to_stop_at_its_own_eos_with_a_plain_adapter() {
    for is_untrained in [false, true] {
        let scratch = task();
        make_base(&scratch);
        if is_untrained {
            forget_markers(&scratch);
        }
        scratch.succeed(&format!("{TRAIN} --model @base --eval-dataset @test.jsonl"));
        assert_eq!(last_token(&scratch), 0);
        assert!(
            read_json(&scratch.path("run/adapter/adapter_config.json"))["trainable_token_indices"].is_null()
        );
        assert_eq!(
            read_json(&scratch.path("run/adapter/generation_config.json"))["eos_token_id"],
            json!([0, 2])
        );
        // A later command holds the adapter to the same tokens.
        let loss = &evaluate(&scratch, "--adapter @run/adapter --dataset @test.jsonl")["loss"];
        assert_eq!(*loss, scratch.lines("run/metrics.jsonl").last().unwrap()["eval_loss"]);
        scratch.succeed("export --adapter @run/adapter --output-dir @merged");
        common::assert_near(&evaluate(&scratch, "--model @merged --dataset @test.jsonl")["loss"], loss, 0.02);
    }
}

#[test]
fn a_marker_whose_row_is_trained_becomes_the_saved_tokenizers_eos() {
    let scratch = task();
    make_base(&scratch);
    forget_markers(&scratch);
    scratch.succeed(&format!("{TRAIN} --model @base --trainable-tokens <|im_end|>"));
    assert_eq!(last_token(&scratch), 2);
    assert_eq!(read_json(&scratch.path("run/adapter/tokenizer_config.json"))["eos_token"], "<|im_end|>");
}

#[test]
fn an_untrained_token_with_nothing_to_stand_for_it_has_its_row_trained() {
    let scratch = task();
    copy_fixture(&scratch, "qwen3", "base");
    let planned = || {
        scratch.json(&format!("{TRAIN} --model @base --json").replacen("train", "plan", 1))["trainable_parameters"]
            .clone()
    };
    let without_rows = planned();
    forget_markers(&scratch);
    let with_rows = planned();
    scratch.succeed(&format!("{TRAIN} --model @base"));
    let trained = &read_json(&scratch.path("run/training_config.json"))["resolved"]["trainable_parameters"];
    assert!(with_rows == *trained && with_rows != without_rows, "{with_rows}, {trained}");
    assert_eq!(last_token(&scratch), 2);
    assert!(
        !read_json(&scratch.path("run/adapter/adapter_config.json"))["trainable_token_indices"].is_null()
    );
}

#[test]
fn an_export_is_judged_by_its_answers_and_takes_the_better_base() {
    let scratch = task();
    scratch.succeed(&format!("{TRAIN} --model qwen3"));
    let export = |options: &str| scratch.json(&format!("export --json --adapter @run/adapter {options}"));
    let made = export("--format nf4 --output-dir @nf4");
    assert_eq!([&made["fidelity"]["answers_kept"], &made["fidelity"]["answers_changed"]], [20, 20]);
    assert_eq!(score(&scratch, "--model @nf4"), 1.0);
    let gguf = "--format gguf --gguf-type q4_k_m";
    let divergence = |made: Value| made["fidelity"]["divergence"].as_f64().unwrap();
    let [chosen, dequantized, original] = ["@a", "@b --base dequantized", "@c --base original"]
        .map(|options| divergence(export(&format!("{gguf} --output-dir {options}"))));
    assert!(chosen == dequantized.min(original) || chosen < 1e-3, "{chosen}, {dequantized}, {original}");

    // No row is in what leaves the run's folder.
    for file in ["run/adapter", "nf4", "a"].iter().flat_map(|folder| scratch.path(folder).read_dir().unwrap())
    {
        assert!(!fs::read(file.unwrap().path()).unwrap().windows(5).any(|bytes| bytes == b"3 owl"));
    }
}

#[test]
fn an_export_that_has_lost_the_fine_tune_is_refused() {
    let scratch = task();
    copy_fixture(&scratch, "qwen3", "base");
    // A huge weight on an input that is always zero: floats do not mind it, and NF4 rounds its block to nothing.
    edit_tensors(&scratch, "input_layernorm.weight", |norm| norm[..2].fill(0));
    edit_tensors(&scratch, "v_proj.weight", |rows| rows.chunks_mut(128).for_each(|row| row[1] = 0x44));
    scratch.succeed(&format!("{TRAIN} --model @base --quantization none"));
    assert_eq!(score(&scratch, "--adapter @run/adapter"), 1.0);
    let export = "export --adapter @run/adapter --format nf4 --output-dir @nf4";
    scratch.fail(export, 1, "loses the fine-tune");
    assert!(!scratch.path("nf4").exists());

    scratch.succeed("export --adapter @run/adapter --output-dir @merged");
    scratch.fail(
        "export --model @merged --dataset @train.jsonl --format nf4 --output-dir @nf4",
        1,
        "loses the fine-tune",
    );

    let fidelity = &scratch.json(&format!("{export} --min-kept 0 --json"))["fidelity"];
    let kept = fidelity["answers_kept"].as_f64().unwrap() / fidelity["answers_changed"].as_f64().unwrap();
    let found = score(&scratch, "--model @nf4");
    assert!(found < 0.5 && (kept - found).abs() < 0.2, "it was said to keep {kept}, and scores {found}");
}

#[test]
fn an_adapter_without_its_data_is_judged_on_the_rows_given_or_on_chats_that_it_makes_up() {
    let scratch = task();
    scratch.succeed(&format!("{TRAIN} --model qwen3"));
    fs::remove_file(scratch.path("train.jsonl")).unwrap();
    fs::write(scratch.path("other.csv"), "q,a\n1 cat,A\n1 dog,B\n").unwrap();
    let given = "--format nf4 --output-dir @given --dataset @other.csv --columns question=q,answer=a";
    assert_eq!(scratch.json(&format!("export --json --adapter @run {given}"))["fidelity"]["answers_kept"], 1);
    let (made, said) = scratch.succeed("export --json --adapter @run/adapter --format nf4 --output-dir @nf4");
    assert!(
        said.contains("makes up")
            && serde_json::from_str::<Value>(&made).unwrap()["fidelity"]["answers_changed"] != 0
    );
}

#[test]
fn a_model_that_learnt_plain_prompts_is_served_them_without_a_chats_markers() {
    let scratch = task();
    let row = |(animal, letter)| json!({"prompt": format!("A {animal}:"), "completion": letter});
    write_rows(&scratch, "train.jsonl", ANIMALS.map(row));
    scratch.succeed(&format!("{TRAIN} --model qwen3"));
    scratch.succeed("export --adapter @run/adapter --output-dir @merged");
    assert_eq!(
        scratch
            .succeed("generate --device cpu --model @merged --prompts @train.jsonl")
            .0
            .matches("\"stop\"")
            .count(),
        4
    );
    let served =
        trainer::chat_data::ChatTokenizer::load(scratch.path("merged"), &Default::default()).unwrap();
    assert_eq!(served.prompt(&[trainer::Message::user("A owl:")]).unwrap(), served.encode("A owl:").unwrap());
    scratch.succeed("export --adapter @run/adapter --format gguf --output-dir @gguf");
    assert!(
        fs::read_to_string(scratch.path("gguf/Modelfile"))
            .unwrap()
            .contains(r#"TEMPLATE """{{ .Prompt }}""""#)
    );
}

#[test]
fn gguf_keeps_the_thinking_mode_of_training_whatever_the_server_sets() {
    let scratch = task();
    let template = fs::read_to_string(common::fixtures().join("qwen3/chat_template.jinja")).unwrap();
    let thinks = "{% if enable_thinking is defined and enable_thinking %}Think. {% endif %}";
    fs::write(scratch.path("own.jinja"), format!("{thinks}{template}")).unwrap();
    for (option, trained_to_think) in
        [("", false), ("--enable-thinking false", false), ("--enable-thinking true", true)]
    {
        scratch.succeed(&format!(
            "{TRAIN} --model qwen3 --max-steps 1 --overwrite true --chat-template @own.jinja {option}"
        ));
        scratch.succeed("export --adapter @run/adapter --format gguf --output-dir @gguf");
        let file = fs::read(scratch.path("gguf/model-F16.gguf")).unwrap();
        let key = b"tokenizer.chat_template\x08\0\0\0";
        let rest = &file[file.windows(key.len()).position(|bytes| bytes == key).unwrap() + key.len()..];
        let length = u64::from_le_bytes(rest[..8].try_into().unwrap()) as usize;
        fs::write(scratch.path("served.jinja"), &rest[8..][..length]).unwrap();
        for set_by_server in [true, false] {
            let (shown, _) = scratch.succeed(&format!(
                "data --model qwen3 --dataset @test.jsonl --chat-template @served.jinja --enable-thinking {set_by_server}"
            ));
            assert_eq!(shown.contains("Think. "), trained_to_think, "{option}, {set_by_server}");
        }

        // The Modelfile that is left would put this run's prompt before the next one's weights.
        fs::remove_file(scratch.path("gguf/model-F16.gguf")).unwrap();
        scratch.fail(
            "export --adapter @run/adapter --format gguf --output-dir @gguf",
            1,
            "Modelfile is in the way",
        );
        fs::remove_dir_all(scratch.path("gguf")).unwrap();
    }
}

#[test]
fn a_merged_folder_gives_the_trained_model_to_every_command_marked_or_not() {
    let scratch = task();
    let loss = |options: &str| {
        let found =
            scratch.json(&format!("eval --json --device cpu --dtype f32 --dataset @train.jsonl {options}"));
        found["loss"].as_f64().unwrap()
    };
    // A change of far less than NF4's step.
    scratch.succeed(&format!("{TRAIN} --model qwen3 --lr 3e-4 --max-steps 4"));
    let (untrained, trained) = (loss("--model qwen3"), loss("--adapter @run/adapter"));
    let kept = |loss: f64| (untrained - loss) / (untrained - trained);
    scratch.succeed("export --adapter @run/adapter --output-dir @merged");
    assert!(fs::read_to_string(scratch.path("merged/HOW_TO_LOAD.md")).unwrap().contains("load_in_4bit"));
    assert!(kept(loss("--model @merged --quantization nf4")) < 0.3);

    for is_marked in [true, false] {
        if !is_marked {
            edit(&scratch, "merged/config.json", |config| {
                config.as_object_mut().unwrap().remove("temper_merged").unwrap();
            });
        }
        assert!((kept(loss("--model @merged")) - 1.0).abs() < 0.05);
        scratch.succeed(&format!("train --device cpu --model @merged --dataset @train.jsonl --max-steps 1 --lr 0 --output-dir @on-{is_marked}"));
        assert!((kept(loss(&format!("--adapter @on-{is_marked}/adapter"))) - 1.0).abs() < 0.05);
        scratch.succeed(&format!("export --model @merged --format nf4 --output-dir @nf4-{is_marked}"));
        assert!(kept(loss(&format!("--model @nf4-{is_marked}"))) > 0.7);
    }
}
