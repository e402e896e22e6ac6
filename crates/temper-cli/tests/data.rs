//! `temper data`, and what the data options do to a run.

mod common;

use std::fs;

use common::{Scratch, assert_near, fixtures};
use serde_json::{Value, json};

const CHATS: &str = "--model qwen3 --dataset chats.jsonl";

fn examples(scratch: &Scratch, args: &str) -> Vec<Value> {
    let (out, _) = scratch.succeed(&format!("data --json {args}"));
    out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn numbers(list: &Value) -> Vec<i64> {
    serde_json::from_value(list.clone()).unwrap()
}

fn read(scratch: &Scratch, name: &str) -> Value {
    serde_json::from_slice(&fs::read(scratch.path(name)).unwrap()).unwrap()
}

fn write(scratch: &Scratch, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(scratch.path(name).parent().unwrap()).unwrap();
    fs::write(scratch.path(name), content).unwrap();
}

#[test]
fn packed_and_unpacked_loss_agree() {
    let scratch = Scratch::new();
    for model in ["llama", "qwen2", "qwen3"] {
        let shared =
            format!("--model {model} --dataset chats.jsonl --device cpu --dtype f32 --max-length 400");
        let alone = scratch.json(&format!("eval --json {shared} --batch-size 1"));
        let packed = scratch.json(&format!("eval --json {shared} --batch-size 1 --packing"));
        assert_near(&packed["loss"], &alone["loss"], 1e-5);
        assert_eq!(packed["num_tokens"], alone["num_tokens"]);

        // One step over all the examples: one at a time, and in packs.
        let packs = examples(&scratch, &format!("{shared} --packing"));
        let (count, packs) =
            (packs.len(), packs.iter().filter_map(|line| line["pack"].as_u64()).max().unwrap() + 1);
        assert!(packs > 1 && packs * 3 < count as u64, "{packs} packs of {count} examples");
        let [alone, packed] = [format!("{count}"), format!("{packs} --packing")].map(|passes| {
            let out = format!("{model}-{}", passes.len());
            let step = format!("--adapter {model}/adapter --max-steps 1 --batch-size 1 --grad-acc {passes}");
            scratch.succeed(&format!("train {shared} {step} --output-dir @{out}"));
            scratch.lines(&format!("{out}/metrics.jsonl")).remove(0)
        });
        assert_eq!(packed["num_tokens"], alone["num_tokens"]);
        assert_near(&packed["loss"], &alone["loss"], 1e-5);
        assert_near(&packed["grad_norm"], &alone["grad_norm"], 1e-5);
    }
}

#[test]
fn json_labels_are_the_tokens_that_eval_counts() {
    let scratch = Scratch::new();
    let lines = examples(&scratch, CHATS);
    let mut supervised = 0;
    for (number, line) in (1..).zip(&lines) {
        let (ids, labels) = (numbers(&line["input_ids"]), numbers(&line["labels"]));
        let prompt = labels.iter().take_while(|label| **label == -100).count();
        assert!(prompt > 0 && labels[prompt..] == ids[prompt..] && line["line"] == number, "{line}");
        supervised += ids.len() - prompt;
    }
    assert_eq!(scratch.json(&format!("eval --json {CHATS} --device cpu"))["num_tokens"], supervised);
    assert_eq!(examples(&scratch, &format!("{CHATS} --eval_split 5 --show eval")).len(), 5);
    scratch.fail(&format!("data {CHATS} --show eval"), 2, "no evaluation data");
}

#[test]
fn the_report_needs_only_a_tokenizer_and_shows_text_as_text() {
    let scratch = Scratch::new();
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        write(&scratch, &format!("model/{file}"), fs::read(fixtures().join("qwen3").join(file)).unwrap());
    }
    write(
        &scratch,
        "set/train.csv",
        format!("Question;Answer;id\nQ\x1b[2J;A;a\nQ;B;b\nQ;B;c\n{};C;long\n", "Q".repeat(99)),
    );
    write(&scratch, "set/val.csv", "question,answer\nQ,B\n");
    let (report, _) = scratch.succeed("data --model @model --dataset @set --max-length 64 --examples 1");
    let expected = [
        "user↵\nQ\\u{1b}[2J<|im_end|>↵\n<|im_start|>assistant↵\n⟦A<|im_end|>↵⟧\n",
        "shape       question/answer (3 rows)",
        "supervised  9 (",
        "over-long   0 cut to 64 tokens, 1 left out",
        "duplicates  1",
        "train.csv:5 (id long)",
        "1 row also in the training data",
        "█",
    ];
    expected.iter().for_each(|part| assert!(report.contains(part), "{part:?} is not in\n{report}"));
    assert!(!report.contains('\x1b'));
    let (coloured, _) = scratch.succeed("data --model @model --dataset @set --color always");
    assert!(coloured.contains("\x1b[1;32mA<|im_end|>↵\x1b[0m"), "{coloured}");
}

#[test]
fn the_method_decides_what_a_row_gives() {
    let scratch = Scratch::new();
    write(
        &scratch,
        "pairs.jsonl",
        json!({"question": "Q", "chosen": "A", "rejected": "BB", "answer": 4}).to_string(),
    );
    let [pair, prompt] = ["dpo", "grpo"].map(|method| {
        examples(&scratch, &format!("--model qwen3 --dataset @pairs.jsonl --method {method}")).remove(0)
    });
    let start = numbers(&prompt["input_ids"]);
    for (side, answer_tokens) in [("", 3), ("rejected_", 4)] {
        let (ids, labels) =
            (numbers(&pair[format!("{side}input_ids")]), numbers(&pair[format!("{side}labels")]));
        assert_eq!(ids[..start.len()], start);
        assert_eq!(labels.iter().filter(|label| **label != -100).count(), answer_tokens);
    }
    assert_eq!(prompt["columns"]["answer"], 4);
    write(&scratch, "plain.jsonl", r#"{"text": "T"}"#);
    let (_, warnings) = scratch.succeed(&format!("data --json {CHATS} @plain.jsonl"));
    assert!(warnings.contains("several shapes: 24 messages, 1 text"), "{warnings}");
    scratch.fail(&format!("data {CHATS} --method dpo"), 1, "chats.jsonl:1: no `rejected`");
}

#[test]
fn config_files_give_the_data_that_train_would_get() {
    let scratch = Scratch::new();
    let settings =
        "model = 'qwen3'\ndataset = 'chats.jsonl'\nlearning_rate = 1e-4\neval_split = 5\ndata_seed = 7";
    write(&scratch, "run.toml", settings);
    write(&scratch, ".env", "TEMPER_EVAL_SPLIT=3");
    let held_out = |args: &str| examples(&scratch, &format!("--show eval {args}"));
    assert_eq!(held_out("@run.toml"), held_out(&format!("{CHATS} --eval-split 5 --seed 7")));
    assert_ne!(held_out("@run.toml"), held_out(&format!("{CHATS} --eval-split 5")));
    assert_eq!(held_out("@run.toml @.env").len(), 3);
    assert_eq!(held_out("@run.toml @.env --eval-split 2").len(), 2);
    let prompts =
        held_out("@run.toml --method grpo --reward numeric --max-prompt-length 4 --truncation left");
    assert!(prompts.iter().all(|prompt| numbers(&prompt["input_ids"]).len() == 4));
}

#[test]
fn a_damaged_parquet_page_gives_one_line_of_error() {
    let scratch = Scratch::new();
    let whole = fs::read(fixtures().join("../../chat-data/tests/fixtures/exported.parquet")).unwrap();
    let reaches_a_panic = (4..whole.len()).step_by(7).any(|place| {
        let mut bytes = whole.clone();
        bytes[place] ^= 0x55;
        write(&scratch, "damaged.parquet", bytes);
        let message = scratch.run("data --model qwen3 --dataset @damaged.parquet").stderr;
        let message = String::from_utf8(message).unwrap();
        assert!(!message.contains("panicked"), "byte {place}: {message}");
        message.contains("a column cannot be decoded")
    });
    assert!(reaches_a_panic);
}

#[test]
fn an_error_cannot_reorder_the_terminal_s_text() {
    Scratch::new().fail("data --model qwen3 --dataset a\u{202e}b.csv", 1, r"a\u{202e}b.csv");
}

#[test]
fn a_hub_dataset_is_named_with_its_subset_and_split() {
    let scratch = Scratch::new();
    let (repo, commit) = ("hub/hub/datasets--owner--sums", "1".repeat(40));
    write(&scratch, &format!("{repo}/refs/main"), &commit);
    for (file, rows) in [("easy/train", 3), ("easy/test", 2), ("hard/train", 1)] {
        let row = "{\"question\": \"Q\", \"answer\": \"A\"}\n";
        write(&scratch, &format!("{repo}/snapshots/{commit}/{file}.jsonl"), row.repeat(rows));
    }
    let count = |args: &str| examples(&scratch, &format!("--model qwen3 --dataset {args}")).len();
    assert_eq!(count("owner/sums/easy owner/sums/hard"), 4);
    assert_eq!(count("owner/sums/easy:test"), 2);
    assert_eq!(count("owner/sums/hard --eval-dataset owner/sums/easy --show eval"), 2);
    assert_eq!(count("owner/sums --dataset-config easy --dataset-test-split test[:1] --show eval"), 1);
    assert_eq!(count(r#"owner/sums/hard {"path":"owner/sums","data_files":"easy/*","limit":4}"#), 5);
    scratch.fail("data --model qwen3 --dataset owner/absent", 1, "owner/absent");
}

#[test]
fn a_run_stops_where_most_rows_lose_their_end_but_a_smoke_run_cuts_them() {
    let scratch = Scratch::new();
    let rows = (0..4).map(|row| format!("{}\n", json!({"question": row, "answer": "Z".repeat(600)})));
    write(&scratch, "long.jsonl", rows.collect::<String>());
    let long = "--model qwen3 --dataset @long.jsonl";
    let length = numbers(&examples(&scratch, long)[0]["input_ids"]).len();
    let train = format!("train {long} --max-length 512 --device cpu --output-dir @out");
    scratch.fail(&train, 2, &format!("Give --max-length {length},"));
    let cut = examples(&scratch, &format!("{long} --smoke"));
    assert_eq!((cut.len(), numbers(&cut[0]["input_ids"]).len()), (4, 512));
}

#[test]
fn standard_input_is_a_dataset_even_where_it_is_read_twice() {
    let scratch = Scratch::new();
    let mut command = scratch.command(
        "train --model qwen3 --dataset - --eval-split 2 --max-steps 1 --device cpu --output-dir @out",
    );
    let output = command.stdin(fs::File::open(fixtures().join("chats.jsonl")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(read(&scratch, "out/training_config.json")["resolved"]["train_rows"], 22);
}

#[test]
fn a_row_that_a_reward_cannot_score_is_skipped_on_request() {
    let scratch = Scratch::new();
    write(&scratch, "sums.csv", "question,solution\nQ,7\nq,none\n");
    let train = "train --method grpo --reward numeric --model qwen3 --dataset @sums.csv --device cpu \
                 --max-steps 1 --max-completion-length 2 --num-generations 2 --batch-size 2 --output-dir @out";
    scratch.fail(train, 1, "sums.csv:3");
    let (_, said) = scratch.succeed(&format!("{train} --skip-invalid"));
    assert!(said.contains("1 row skipped as invalid"), "{said}");
    assert_eq!(read(&scratch, "out/training_config.json")["resolved"]["train_rows"], 1);
}

#[test]
fn ignored_columns_are_listed_and_travel_with_the_adapter() {
    let scratch = Scratch::new();
    write(&scratch, "a.csv", "question,answer,note\nQ,A,Somebody should look at this again\n");
    let train = "train --model qwen3 --dataset @a.csv --max-steps 1 --device cpu --output-dir @out";
    scratch.fail(train, 1, "--ignore-columns note");
    assert!(scratch.succeed(&format!("{train} --ignore-columns note")).1.contains("not read: `note`"));
    scratch.succeed("eval --adapter @out/adapter --dataset @a.csv --device cpu");
}

#[test]
fn a_stored_mistral_run_resumes_with_the_tokenizer_that_it_saved() {
    let scratch = Scratch::new();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        write(&scratch, &format!("base/{file}"), fs::read(fixtures().join("mistral").join(file)).unwrap());
    }
    let data = "--model @base --dataset chats.jsonl";
    let (train, before) = (format!("train {data} --device cpu --output-dir @out"), examples(&scratch, data));
    scratch.succeed(&format!("{train} --max-steps 1 --legacy-rows"));

    // As if the run's tokenizer class had overruled this.
    let mut tokenizer = read(&scratch, "base/tokenizer.json");
    tokenizer["normalizer"] = json!({"type": "Lowercase"});
    write(&scratch, "base/tokenizer.json", tokenizer.to_string());
    assert_ne!(examples(&scratch, data), before);
    assert!(scratch.succeed(&format!("{train} --max-steps 2")).1.contains("resuming after step 1"));
}
