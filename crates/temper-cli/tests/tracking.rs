//! Trackers, against stand-ins on loopback, and the report's page. `check_trackers.py` uses the real ones.

mod common;

use std::fs;
use std::sync::{Arc, Mutex};

use common::Scratch;
use serde_json::{Value, json};
use test_support::http::{self, Request, Response};

const TRAIN: &str = "train --model qwen3 --dataset chats.jsonl --device cpu --eval-split 4 --eval-steps 2 --save-steps 2 \
                     --sample-answers 1 --output-dir @out";

/// What an MLflow server holds. It keeps every entry that it is sent, so a repeat shows.
#[derive(Default)]
struct Mlflow {
    is_down: bool,
    /// Whether it takes the next metrics, and then fails to say so.
    loses_an_answer: bool,
    requests: Vec<Request>,
    runs: Vec<Value>,
    metrics: Vec<Value>,
    params: Vec<Value>,
    status: Value,
    table: Value,
}

impl Mlflow {
    fn answer(&mut self, request: Request) -> Response {
        self.requests.push(request.clone());
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let list = |key: &str| body[key].as_array().cloned().unwrap_or_default();
        let info = json!({"run_id": "r1", "artifact_uri": "mlflow-artifacts:/0/r1/artifacts"});
        let answer = match request.path().trim_start_matches("/api/2.0/") {
            _ if self.is_down => return Response::new(503, "", ""),
            "mlflow/runs/search" => {
                let is_named = |run: &Value| {
                    body["filter"].as_str().unwrap().contains(run["tags"][0]["value"].as_str().unwrap())
                };
                let run = json!({"info": info, "data": {"metrics": self.metrics, "params": self.params}});
                if self.runs.iter().any(is_named) { json!({"runs": [run]}) } else { json!({}) }
            }
            "mlflow/runs/create" => {
                self.runs.push(body);
                json!({"run": {"info": info}})
            }
            "mlflow/runs/update" => {
                self.status = body["status"].clone();
                json!({})
            }
            "mlflow/runs/log-batch" => {
                self.params.extend(list("params"));
                self.metrics.extend(list("metrics"));
                if !list("metrics").is_empty() && std::mem::take(&mut self.loses_an_answer) {
                    return Response::raw("");
                }
                json!({})
            }
            "mlflow-artifacts/artifacts/0/r1/artifacts/sample_answers.json" => {
                self.table = body;
                json!({})
            }
            other => return Response::new(400, "", other),
        };
        Response::new(200, "", answer.to_string())
    }

    fn series(&self, key: &str) -> Vec<Value> {
        self.metrics
            .iter()
            .filter(|own| own["key"] == key)
            .map(|own| json!([own["step"], own["value"]]))
            .collect()
    }
}

fn logged(scratch: &Scratch, key: &str) -> Vec<Value> {
    let lines = scratch.lines("out/metrics.jsonl").into_iter().filter(|line| line[key].is_number());
    lines.map(|line| json!([line["step"], line[key]])).collect()
}

/// Returns what was said.
fn train(scratch: &Scratch, options: &str, variables: &[(&str, &str)]) -> String {
    let mut command = scratch.command(&format!("{TRAIN} --lr-scheduler-type constant {options}"));
    for (name, _) in std::env::vars_os() {
        if ["MLFLOW_", "WANDB_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    let output = command.env("NO_PROXY", "127.0.0.1").envs(variables.iter().copied()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    said
}

#[test]
fn mlflow_gets_each_step_once_in_one_record_whatever_fails() {
    let (scratch, state) = (Scratch::new(), Arc::new(Mutex::new(Mlflow::default())));
    let own = Arc::clone(&state);
    let url = format!("http://{}", http::serve(move |request| own.lock().unwrap().answer(request)).unwrap());
    let variables = [("MLFLOW_TRACKING_URI", &url[..]), ("MLFLOW_TRACKING_TOKEN", "sesame")];
    let asked = "--report-to mlflow tensorboard --run-name trial --teacher-url http://me:sesame@127.0.0.1/v1?key=sesame";

    train(&scratch, "--max-steps 2", &variables);
    assert!(state.lock().unwrap().requests.is_empty(), "nothing is sent unless it is asked for");
    state.lock().unwrap().loses_an_answer = true;
    train(&scratch, &format!("{asked} --max-steps 4"), &variables);
    state.lock().unwrap().is_down = true;
    let said = train(&scratch, &format!("{asked} --max-steps 6"), &variables);
    assert!(said.contains("MLflow does not have all of this run") && !said.contains("sesame"), "{said}");
    state.lock().unwrap().is_down = false;
    // The run has finished, so this only sends what is missing.
    assert!(train(&scratch, &format!("{asked} --max-steps 6"), &variables).contains("already finished"));
    // Steps 5 and 6 are now taken again.
    fs::remove_dir_all(scratch.path("out/checkpoint-6")).unwrap();
    train(&scratch, &format!("{asked} --max-steps 8"), &variables);

    let state = state.lock().unwrap();
    assert_eq!(
        (state.runs.len(), &state.runs[0]["run_name"], &state.status),
        (1, &json!("trial"), &json!("FINISHED"))
    );
    assert_eq!((state.series("loss").len(), state.series("eval_loss").len()), (8, 5));
    ["loss", "eval_loss", "grad_norm"]
        .into_iter()
        .for_each(|key| assert_eq!(state.series(key), logged(&scratch, key)));
    assert_eq!(state.params.iter().filter(|own| **own == json!({"key": "lora_r", "value": "16"})).count(), 1);
    assert_eq!(state.table["data"][0][2], scratch.lines("out/samples.jsonl")[0]["answer"]);
    for request in &state.requests {
        assert_eq!(request.header("authorization"), Some("Bearer sesame"));
        assert!(!String::from_utf8_lossy(&request.body).contains("sesame"));
    }
    assert!(scratch.path("out/tensorboard").exists());
}

#[test]
fn a_tracker_that_cannot_work_is_named() {
    let scratch = Scratch::new();
    let output = scratch
        .command(&format!("{TRAIN} --report-to mlflow"))
        .env("MLFLOW_TRACKING_URI", "./mlruns")
        .output()
        .unwrap();
    assert!(
        output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("mlflow server")
    );
    let said = train(&scratch, "--max-steps 1 --report-to wandb --python @nowhere", &[]);
    assert!(
        said.contains("Weights & Biases does not have all of this run") && !said.contains("no effect"),
        "{said}"
    );
}

/// A client that writes what it is given to `calls.jsonl`, and goes on from the lines that are there.
const WANDB: &str = r#"
import json, pathlib, types
CALLS = pathlib.Path(__file__).with_name("calls.jsonl")
Settings = Table = dict
def note(*call):
    with CALLS.open("a") as file:
        print(json.dumps(call), file=file)
def init(**options):
    note("init", options)
    steps = [call[1] + 1 for call in map(json.loads, CALLS.read_text().splitlines()) if call[0] == "log"]
    summary, nothing = {}, lambda *_, **__: None
    return types.SimpleNamespace(
        offline=False, step=max(steps, default=0), summary=summary, define_metric=nothing,
        config=types.SimpleNamespace(update=nothing), log=lambda numbers, step, commit: note("log", step, numbers),
        finish=lambda exit_code: note("finish", exit_code, summary))
"#;

#[test]
fn wandb_gets_each_step_once_under_transformers_names() {
    let scratch = Scratch::new();
    fs::write(scratch.path("wandb.py"), WANDB).unwrap();
    for steps in [2, 4] {
        train(
            &scratch,
            &format!("--report-to wandb --max-steps {steps}"),
            &[("PYTHONPATH", scratch.path("").to_str().unwrap())],
        );
    }
    let calls = scratch.lines("calls.jsonl");
    let of = |kind: &'static str| calls.iter().filter(move |call| call[0] == kind);
    let starts: Vec<_> = of("init").map(|call| (&call[1]["id"], &call[1]["name"])).collect();
    assert!(starts.len() == 2 && starts[0] == starts[1] && starts[0].1 == "out", "{starts:?}");
    for (theirs, own) in [("train/loss", "loss"), ("eval/loss", "eval_loss")] {
        let lines = of("log").map(|call| &call[2]).filter(|numbers| numbers[theirs].is_number());
        let found: Vec<_> =
            lines.map(|numbers| json!([numbers["train/global_step"], numbers[theirs]])).collect();
        assert_eq!(found, logged(&scratch, own));
    }
    let last = of("finish").next_back().unwrap();
    assert!(
        last[1] == 0 && last[2]["train_loss"].is_number() && last[2]["sample_answers"]["data"].is_array(),
        "{last}"
    );
}

fn page(scratch: &Scratch) -> String {
    scratch.succeed("report @out --output @page.html");
    fs::read_to_string(scratch.path("page.html")).unwrap()
}

#[test]
fn the_page_shows_turns_wrong_rows_and_completions() {
    let scratch = Scratch::new();
    let grpo = "--method grpo --dataset prompts.jsonl --reward regex:^[a-m] --num-generations 2 --max-completion-length 3 \
                --per-device-train-batch-size 2 --eval-split 2 --score exact --max-steps 14";
    scratch.succeed(&format!("train --model qwen3 --device cpu {grpo} --output-dir @out"));
    let html = page(&scratch);
    let (samples, rest) = html.split_once("Wrong answers").unwrap();
    let (wrong, completions) = rest.split_once("Completions by step").unwrap();
    for part in [samples, wrong, completions] {
        assert!(
            part.contains("<dt>user</dt>") && !part.contains("im_start") && !part.contains("<dt>assistant")
        );
    }
    assert!(wrong.contains(": 2 at step 14") && wrong.contains("<th>prompts.jsonl:"), "{wrong}");
    assert_eq!(completions.matches("mean reward").count(), 12);
    assert!(completions.contains("step 1: ") && completions.contains("step 14: "));
}

#[test]
fn each_familys_prompt_is_cut_into_its_turns() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("out")).unwrap();
    fs::write(scratch.path("out/metrics.jsonl"), "").unwrap();
    let turn = |role, said| format!("<dt>{role}</dt><dd><pre>{said}</pre></dd>");
    let chat =
        [turn("user", "a &lt; b?"), turn("assistant", "No &lt;|x|&gt; é"), turn("user", "Why")].concat();
    for (prompt, expected) in [
        (
            "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nWhy<|im_end|>\n",
            &chat,
        ),
        (
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|><|start_header_id|>assistant\
             <|end_header_id|>\n\nA<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nWhy<|eot_id|>",
            &chat,
        ),
        (
            "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n<start_of_turn>user\nWhy",
            &chat,
        ),
        ("<s>[INST] Q [/INST] A</s>[INST] Why [/INST]", &chat),
        ("<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nWhy<|end|>\n<|assistant|>\n", &chat),
        ("user\nQ <|", &turn("", "user\na &lt; b? &lt;|")),
    ] {
        let prompt = prompt.replace('Q', "a < b?").replace('A', "No <|x|> é");
        fs::write(
            scratch.path("out/samples.jsonl"),
            format!("{}\n", json!({"step": 0, "prompt": prompt, "answer": ""})),
        )
        .unwrap();
        assert!(page(&scratch).contains(&format!("<dl class=\"prompt\">{expected}</dl>")), "{prompt}");
    }
}
