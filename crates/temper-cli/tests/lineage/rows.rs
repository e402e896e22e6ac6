//! Rows become the tokens that the adapter was trained on, in every command.

use std::fs;

use serde_json::{Value, json};

use crate::common::{Scratch, assert_near};
use crate::{EVAL, TRAIN};

const READING: &str = "--columns question=ticket,answer=queue --system-prompt Route. --loss-on all \
                       --max-length 40 --truncation left";

fn tickets() -> Scratch {
    let scratch = Scratch::new();
    let rows: String = (0..20).map(|row| format!("Order {} is late,desk {}\n", row * 37, row % 3)).collect();
    scratch.write("tickets.csv", format!("ticket,queue\n{rows}"));
    scratch
}

#[test]
fn each_command_reads_rows_as_the_run_did() {
    let (scratch, data) = (tickets(), "--dataset @tickets.csv");
    scratch.succeed(&format!("{TRAIN} --model qwen3 {data} {READING} --output-dir @run"));
    let adapter = "--adapter @run/adapter";
    let expected = scratch.examples(&format!("--model qwen3 {data} {READING}"));
    assert_eq!(scratch.examples(&format!("{adapter} {data}")), expected);
    let found = scratch.eval(&format!("{adapter} {data}"));
    assert_eq!(found, scratch.eval(&format!("{adapter} {data} {READING} --inherit false")));
    let exported = scratch.json(&format!("export {adapter} {data} --output-dir @merged --json"));
    assert_eq!(exported["output_drift"]["num_tokens"], found["num_tokens"]);

    let (out, _) = scratch.succeed(&format!("generate {adapter} --prompts @tickets.csv --max-new-tokens 1"));
    let first: Value = serde_json::from_str(out.lines().next().unwrap()).unwrap();
    let chat = "<|im_start|>system\nRoute.<|im_end|>\n<|im_start|>user\nOrder 0 is late<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!((out.lines().count(), &first["prompt"]), (20, &json!(chat)));

    // A second run hands them on.
    scratch.succeed(&format!("{TRAIN} {adapter} {data} --output-dir @next"));
    assert_eq!(scratch.examples(&format!("--adapter @next/adapter {data}")), expected);
    scratch.fail(&format!("{EVAL} {adapter} {data} --inherit false"), 1, "--columns");

    // An option that is given wins, even with its default value.
    let usual = "--loss-on assistant --max-length 2048";
    let expected = format!("{data} {READING} {usual}");
    assert_eq!(
        scratch.examples(&format!("{adapter} {data} {usual}")),
        scratch.examples(&format!("--model qwen3 {expected}"))
    );
    assert_eq!(
        scratch.eval(&format!("{adapter} {data} {usual}")),
        scratch.eval(&format!("{adapter} {expected} --inherit false"))
    );
}

#[test]
fn a_command_names_what_it_took_in_flags_that_can_be_pasted() {
    let (scratch, data) = (Scratch::new(), "--dataset pairs.jsonl");
    let own = "--method dpo --beta 0.3 --eval-split 0.25 --seed 7 --system-prompt Route.";
    scratch.succeed(&format!("{TRAIN} --model qwen3 {data} {own} --output-dir @run"));
    let measured = format!("--adapter @run/adapter {data} --method dpo");
    let (_, err) = scratch.succeed(&format!("{EVAL} {measured}"));
    let taken = err.lines().filter(|line| line.contains("the adapter"));
    let flags: Vec<_> = taken.filter_map(|line| Some(&line[line.find("--")?..])).collect();
    let typed = format!("{measured} {} --system-prompt Route. --inherit false", flags.join(" "));
    assert_eq!(scratch.eval(&typed), scratch.eval(&measured), "{typed}");

    let hint = |more: &str| scratch.succeed(&format!("{EVAL} --adapter @run/adapter {data} {more}")).1;
    assert!(hint("").contains("add --method dpo") && !hint("--method sft").contains("add --method"));
    let notices = |more: &str| {
        scratch.succeed(&format!("generate --adapter @run/adapter --max-new-tokens 1 {more} Hi")).1
    };
    assert!(
        notices("").contains("its system prompt") && !notices("--system-prompt Be.").contains("its system")
    );
}

#[test]
fn dpo_after_sft_keeps_the_system_prompt_and_reads_its_own_columns() {
    let (scratch, dpo) = (tickets(), "--method dpo --dataset pairs.jsonl");
    scratch.succeed(&format!("{TRAIN} --model qwen3 --dataset @tickets.csv {READING} --output-dir @sft"));
    assert_eq!(
        scratch.examples(&format!("--adapter @sft/adapter {dpo}")),
        scratch.examples(&format!("--model qwen3 --system-prompt Route. {dpo}"))
    );
    let train = format!("{TRAIN} --adapter @sft/adapter {dpo} --output-dir @dpo");
    scratch.succeed(&train);
    assert_eq!(scratch.read("dpo/adapter/temper.json")["system_prompt"], "Route.");
    assert!(scratch.succeed(&format!("{train} --max-steps 2")).1.contains("resuming after step 1"));
}

#[test]
fn the_held_out_rows_stay_held_out() {
    let (scratch, data) = (Scratch::new(), "--dataset chats.jsonl");
    let split = "--eval-split 5 --seed 7";
    scratch.succeed(&format!("{TRAIN} --model qwen3 {data} {split} --output-dir @run"));
    // Away from its run, and with the data under another name.
    fs::rename(scratch.path("run/adapter"), scratch.path("alone")).unwrap();
    let rows = fs::read_to_string(crate::common::fixtures().join("chats.jsonl")).unwrap();
    scratch.write("same.jsonl", &rows);
    let expected = &scratch.read("run/run_metrics.json")["evaluation"];
    for options in ["--dataset chats.jsonl --eval-split 5", "--dataset @same.jsonl"] {
        let found = scratch.eval(&format!("--adapter @alone {options}"));
        assert_eq!(found["num_tokens"], expected["num_tokens"]);
        assert_near(&found["loss"], &expected["loss"], 1e-9);
    }
    assert_eq!(
        scratch.examples(&format!("--adapter @alone {data}")),
        scratch.examples(&format!("--model qwen3 {data} {split}"))
    );
    let (_, err) = scratch.succeed(&format!("{EVAL} --adapter @alone {data} --eval-split 5 --data-seed 1"));
    assert!(err.contains("may have been trained on rows that this split holds out"), "{err}");

    scratch.write("other.jsonl", rows.split_once('\n').unwrap().1);
    assert_eq!(scratch.eval("--adapter @alone --dataset @other.jsonl")["num_examples"], 23);
    assert_eq!(scratch.eval(&format!("--adapter @alone {data} --inherit false"))["num_examples"], 24);
}

#[test]
fn no_row_and_no_path_of_the_data_enters_an_adapter() {
    let scratch = tickets();
    let data = "--dataset @tickets.csv --eval-split 4 --dataset-cache-dir @tickets-cache";
    scratch.succeed(&format!("{TRAIN} --model qwen3 {data} {READING} --output-dir @run"));
    for file in scratch.path("run/adapter").read_dir().unwrap().map(Result::unwrap) {
        let text = String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned();
        assert!(!text.contains("tickets") && !text.contains("is late"), "{file:?}");
    }
}

#[test]
fn a_prompt_takes_the_form_that_was_trained() {
    let (scratch, chat) = (Scratch::new(), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    // A `prompt` column of a file is never templated, so it shows what each form answers.
    scratch.write("forms.jsonl", format!("{}\n{}\n", json!({"prompt": "Hi"}), json!({"prompt": chat})));
    for (run, row, is_plain) in [
        ("completion", json!({"prompt": "Hi", "completion": " there"}), true),
        ("text", json!({"text": "Hi there"}), true),
        ("question", json!({"question": "Hi", "answer": "there"}), false),
        ("templated", json!({"text": format!("{chat}there<|im_end|>")}), false),
    ] {
        scratch.write("row.jsonl", row.to_string());
        scratch.succeed(&format!("{TRAIN} --model qwen3 --dataset @row.jsonl --output-dir @{run}"));
        let generate = |options: &str| {
            scratch
                .succeed(&format!(
                    "generate --device cpu --adapter @{run}/adapter --max-new-tokens 8 {options}"
                ))
                .0
        };
        let answer =
            |line: &str| format!("{}\n", line.parse::<Value>().unwrap()["completion"].as_str().unwrap());
        let forms: Vec<_> = generate("--prompts @forms.jsonl").lines().map(answer).collect();
        assert_ne!(forms[0], forms[1]);
        assert_eq!(generate("Hi"), forms[usize::from(!is_plain)], "{run}");
        assert_eq!(generate(&format!("--plain {} Hi", !is_plain)), forms[usize::from(is_plain)], "{run}");
    }
    scratch.fail("generate --adapter @text/adapter --system-prompt Be. Hi", 2, "add --plain false");
}
