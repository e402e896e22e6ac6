//! `temper synth` and `temper train --use-agentic`, against servers on loopback.

mod common;
mod teacher;

use std::collections::HashSet;
use std::fs;
use std::sync::mpsc;
use std::time::Duration;

use common::Scratch;
use serde_json::{Value, json};
use teacher::{Act, Server};

const STUDENT: &str = "--model qwen3 --device cpu --max-steps 2 --logging-steps 1 --batch-size 4";
const KEY: &str = "sk-0123456789-secret";

fn complaint(status: u16, message: &str) -> Act {
    Act::Send(status, "", json!({"error": {"message": message}}).to_string())
}

/// The sum that a record asks for.
fn sum_asked(turns: &Value) -> u64 {
    let question = turns.as_array().unwrap().iter().find(|turn| turn["role"] == "user").unwrap();
    question["content"].as_str().unwrap().split([' ', '?']).filter_map(|word| word.parse::<u64>().ok()).sum()
}

/// One of each fault, between sound replies.
fn unruly(call: &teacher::Call) -> Act {
    match call.number {
        0 => Act::Send(429, "retry-after: 0\r\n", "slow down".into()),
        2 => Act::Send(200, "", "<html>not what you wanted".into()),
        4 => Act::Stall(b""),
        6 => Act::Stall(b"HTTP/1.1 200 OK\r\ncontent-length: 900\r\n\r\n{\"choices\""),
        8 => Act::HangUp(b"\xff\xfe\0 not HTTP\r\n\r\n"),
        10 => Act::HangUp(b"HTTP/1.1 200 OK\r\ncontent-length: 900\r\n\r\n{\"choices\""),
        12 => complaint(503, "loading"),
        14 => complaint(429, "too many"),
        16 => Act::Say("{\"answer\": \"It is".into(), "length"),
        18 => Act::Say(String::new(), "stop"),
        _ => Act::Answer,
    }
}

#[test]
fn each_method_trains_on_what_an_unruly_server_gave() {
    let check = |method: &str, extra: &str| {
        let (scratch, server) = (Scratch::new(), Server::new(unruly));
        let options = format!("--method {method} {} --teacher-timeout 2", server.options());
        let report = scratch.json(&format!("synth {options} --num-records 8 -o @data.jsonl --json"));
        assert!(report["failed_calls"].as_u64().unwrap() >= 8 && report["calls"] == server.calls().len());
        let rows = scratch.lines("data.jsonl");
        assert_eq!(rows.len(), 8);
        for row in rows {
            assert_eq!(
                json!([row["score"], row["teacher"], row["judge"]]),
                json!([4, "only-model", "only-model"])
            );
            let sum = sum_asked(row.get("messages").unwrap_or(&row["prompt"]));
            match method {
                "sft" => assert_eq!(row["messages"][1]["content"], format!("It is {sum}.")),
                "dpo" => assert_eq!(row["rejected"][0]["content"], (sum + 1).to_string()),
                _ => assert_eq!(row["answer"], sum.to_string()),
            }
        }
        let training =
            format!("train {STUDENT} --method {method} --dataset @data.jsonl --output-dir @run {extra}");
        let (_, said) = scratch.succeed(&training);
        assert!(!said.contains("no prompt asks for") && !said.contains("several shapes"), "{said}");
        assert_eq!(scratch.lines("run/metrics.jsonl").len(), 2);
    };
    std::thread::scope(|scope| {
        for (method, extra) in
            [("sft", ""), ("dpo", ""), ("grpo", "--num-generations 2 --max-completion-length 8")]
        {
            scope.spawn(move || check(method, extra));
        }
    });
}

#[test]
fn no_call_is_made_until_retry_after_has_passed() {
    let scratch = Scratch::new();
    let server = Server::new(|call| match call.number {
        0 => Act::Send(429, "retry-after: 2\r\n", String::new()),
        _ => Act::Answer,
    });
    scratch
        .succeed(&format!("synth {} --num-records 12 --teacher-concurrency 3 -o @a.jsonl", server.options()));
    let calls = server.calls();
    assert!(calls[1].arrived - calls[0].arrived >= Duration::from_secs(2));
    assert!(server.most_open() <= 3, "{}", server.most_open());
}

#[test]
fn a_server_that_cannot_help_ends_the_run_at_once() {
    let scratch = Scratch::new();
    for (status, headers, body, remedy) in [
        (401, "", "{}", "TEACHER_API_KEY"),
        (404, "", "{}", "ends in /v1"),
        (307, "location: /elsewhere\r\n", "", "redirects are not followed"),
        (429, "retry-after: 86400\r\n", "", "a pause of 86400 s"),
        (429, "", r#"{"error": {"code": "insufficient_quota"}}"#, "credit"),
        (429, "", r#"{"error": {"code": "credit_balance_exhausted"}}"#, "the account's credit"),
        (429, "", r#"{"error": {"code": "other", "type": "insufficient_quota"}}"#, "the account's credit"),
        (400, "", r#"{"error": {"message": "The credit balance is too low."}}"#, "the account's credit"),
    ] {
        let server = Server::new(move |_| Act::Send(status, headers, body.into()));
        scratch.fail(&format!("synth {} -o @a.jsonl", server.options()), 1, remedy);
        assert_eq!(server.calls().len(), 1);
    }
}

#[test]
fn parameters_that_a_server_refuses_are_given_up() {
    let scratch = Scratch::new();
    let server = Server::new(|call| {
        let has = |name: &str| call.body.get(name).is_some();
        if has("max_tokens") {
            complaint(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        } else if has("temperature") {
            complaint(400, "'temperature' must be left at 1")
        } else if call.body["messages"][0]["role"] == "system" {
            complaint(400, "System role not supported")
        } else if has("response_format") {
            complaint(422, "bad request")
        } else {
            Act::Answer
        }
    });
    let models = "--teacher-model writer --judge-model critic";
    let report =
        scratch.json(&format!("synth {} {models} --num-records 1 -o @a.jsonl --json", server.options()));
    assert_eq!(json!([report["failed_calls"], report["calls"]]), json!([5, 5 + 1 + 3]));
    let formats: Value =
        server.calls()[2..5].iter().map(|call| call.body["response_format"]["type"].clone()).collect();
    assert_eq!(formats, json!(["json_schema", "json_object", null]));
    let row = &scratch.lines("a.jsonl")[0];
    assert_eq!(json!([row["teacher"], row["judge"]]), json!(["writer", "critic"]));
}

fn all_text_under(folder: &std::path::Path) -> String {
    let read = |path: std::path::PathBuf| match path.is_dir() {
        true => all_text_under(&path),
        false => String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned(),
    };
    fs::read_dir(folder).unwrap().map(|entry| read(entry.unwrap().path())).collect()
}

#[test]
fn credentials_reach_the_server_and_nothing_else() {
    // The second is the base64 of the login.
    let login = "me:login-secret-word";
    for (login, key, header) in [
        (String::new(), KEY, format!("Bearer {KEY}")),
        (format!("{login}@"), "", "Basic bWU6bG9naW4tc2VjcmV0LXdvcmQ=".into()),
    ] {
        let scratch = Scratch::new();
        let server = Server::new(|call| match call.number {
            0 => Act::Send(500, "retry-after: 0\r\n", call.head.clone()),
            2 => Act::Say(call.head.clone(), "stop"),
            _ => Act::Answer,
        });
        let url = format!("http://{login}{}/v1?key=query-secret-word", server.place);
        let options = format!("--use-agentic --task Sums --teacher-url {url} --num-synthetic 4");
        let mut command = scratch
            .command(&format!("train {STUDENT} {options} --synthetic-path @a.jsonl --output-dir @run"));
        let output = command.env("TEACHER_API_KEY", key).output().unwrap();
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && shown.contains("(hidden)"), "{shown}");
        let head = &server.calls()[0].head;
        assert!(
            head.contains(&header) && head.contains("/v1/chat/completions?key=query-secret-word"),
            "{head}"
        );
        let everything = shown + &all_text_under(&scratch.path(""));
        assert!(everything.contains(&server.place));
        for secret in [&header[7..], "login-secret", "query-secret"] {
            assert!(!everything.contains(secret), "{secret}");
        }
    }
}

#[test]
fn a_killed_run_pays_again_only_for_the_call_that_was_open() {
    let (scratch, (stalled, has_stalled)) = (Scratch::new(), mpsc::channel());
    let server = Server::new(move |call| match call.number {
        9 => stalled.send(()).map(|()| Act::Stall(b"")).unwrap(),
        _ => Act::Answer,
    });
    let command = format!("synth {} --num-records 5 --teacher-concurrency 1 -o @a.jsonl", server.options());
    let mut child = scratch.command(&command).stderr(std::process::Stdio::null()).spawn().unwrap();
    let reached = has_stalled.recv_timeout(Duration::from_secs(120));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(reached.is_ok() && scratch.lines("a.jsonl").len() == 2);

    scratch.succeed(&command);
    let bodies: Vec<_> = server.calls().iter().map(|call| call.body.to_string()).collect();
    assert_eq!((bodies.len(), HashSet::<&String>::from_iter(&bodies).len()), (1 + 5 * 3 + 1, 1 + 5 * 3));
}

#[test]
fn training_makes_its_data_once_whichever_command_asks() {
    let (scratch, server) = (Scratch::new(), Server::sound());
    let data = "--use_agentic --num_synthetic 12 --synthetic_path @a.jsonl";
    let options = format!("{STUDENT} {data} {} --output-dir @run", server.options());
    assert_eq!(scratch.json(&format!("plan {options} --json"))["steps"], Value::Null);
    scratch.fail(&format!("train {options} --model ./absent"), 1, "absent");
    for option in ["--dataset", "--eval-dataset"] {
        scratch.fail(&format!("train {options} {option} @absent.jsonl"), 1, "absent.jsonl");
    }
    assert!(server.calls().is_empty());

    scratch.succeed(&format!("train {options} --smoke"));
    assert_eq!(scratch.lines("a.jsonl").len(), 8);
    scratch.succeed(&format!("sweep {options} --grid learning-rate=1e-4,1e-3"));
    scratch.succeed(&format!("train {options}"));
    assert_eq!(server.calls().len(), 2 + 12 * 3);
    assert_eq!(scratch.json(&format!("plan {options} --json"))["steps"], 2);

    // Neither a longer file nor the lack of a teacher makes it another run.
    scratch.succeed(&format!("synth {} --num-records 14 -o @a.jsonl", server.options()));
    let (_, said) =
        scratch.succeed(&format!("train {STUDENT} {data} --task Arithmetic --output-dir @run --max-steps 3"));
    assert!(said.contains("resuming after step 2"), "{said}");
    assert!(scratch.succeed("train @run/training_config.json").1.contains("already finished"));
    assert_eq!(server.calls().len(), 2 + 14 * 3);
}

#[test]
fn an_adapter_keeps_the_system_turn_that_its_records_had() {
    let (scratch, server) = (Scratch::new(), Server::sound());
    let data = "--use_agentic --reasoning --system-prompt Unused --num_synthetic 4 --synthetic_path @a.jsonl";
    scratch.succeed(&format!("train {STUDENT} {data} {} --output-dir @run", server.options()));
    let record: Value =
        std::fs::read_to_string(scratch.path("run/adapter/temper.json")).unwrap().parse().unwrap();
    assert_eq!(
        record["system_prompt"].as_str(),
        scratch.lines("a.jsonl")[0]["messages"][0]["content"].as_str()
    );
}

#[test]
fn another_server_is_not_answered_from_the_journal() {
    let scratch = Scratch::new();
    for server in [Server::sound(), Server::sound()] {
        scratch.succeed(&format!("synth {} --num-records 2 -o @a.jsonl", server.options()));
        assert!(!server.calls().is_empty());
        std::fs::remove_file(scratch.path("a.jsonl")).unwrap();
    }
}

#[test]
fn a_local_teacher_s_reply_is_begun_for_it_and_noise_is_not_kept() {
    let command = "synth --task Sums --model qwen3 --device cpu --teacher-max-tokens 6 -o @a.jsonl";
    let scratch = Scratch::new();
    scratch.fail(command, 1, "raise --teacher-max-tokens");
    let reply = &scratch.lines("a.jsonl.journal")[1]["reply"];
    assert!(
        reply["model"] == "qwen3" && reply["text"].as_str().unwrap().starts_with("{\"topics\": [\""),
        "{reply}"
    );
}

#[test]
fn bad_options_are_refused_before_any_call() {
    let (scratch, server) = (Scratch::new(), Server::sound());
    for (options, cause) in [
        ("--num-records 0", "--num-records"),
        ("--min-quality-score 5", "from 0 to 4"),
        ("--teacher-temperature NaN", "--teacher-temperature"),
        ("--teacher-timeout -1", "--teacher-timeout"),
        ("--teacher-concurrency 0", "--teacher-concurrency"),
        ("--teacher-url nowhere", "must be a URL"),
        ("--teacher-key-env sk-abc", "not the key itself"),
        ("--teacher-key-env NOT_SET_ANYWHERE", "holds no key"),
        ("--teacher-model a --model b", "give one"),
        ("-o @a.csv", "ends in .jsonl"),
    ] {
        scratch.fail(&format!("synth {} -o @a.jsonl {options}", server.options()), 2, cause);
    }
    scratch.fail("synth -o @a.jsonl", 2, "--task: is needed");
    scratch.fail("synth --task Sums -o @a.jsonl", 2, "a teacher is needed");
    scratch.fail(&format!("train {STUDENT} {} --output-dir @run", server.options()), 2, "--use-agentic");
    assert!(server.calls().is_empty() && !scratch.path("a.jsonl.journal").exists());
}
