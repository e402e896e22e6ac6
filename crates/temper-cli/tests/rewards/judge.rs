//! A judge, on a server of the test's own.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use test_support::http::{self, Response};

use crate::common::Scratch;
use crate::{GRPO, write_rows};

const KEY: &str = "sk-test-0123456789abcdef";

/// A server that replies by the text that it is asked about, its URL, and the requests that it has had.
fn server(reply: fn(&str) -> (u16, String)) -> (String, Arc<Mutex<Vec<Value>>>) {
    let seen = Arc::<Mutex<Vec<Value>>>::default();
    let log = Arc::clone(&seen);
    let address = http::serve(move |request| {
        let mut body: Value = serde_json::from_slice(&request.body).unwrap();
        let (status, text) = reply(body["messages"][0]["content"].as_str().unwrap());
        body["key"] = json!(request.header("authorization"));
        log.lock().unwrap().push(body);
        Response::new(status, "", json!({"choices": [{"message": {"content": text}}]}).to_string())
    });
    (format!("http://{}/v1", address.unwrap()), seen)
}

fn run(scratch: &Scratch, args: &str) -> (bool, String) {
    let rows = [json!({"question": "One?", "answer": "Uno"}), json!({"question": "Two?", "answer": "Dos"})];
    write_rows(scratch, "rows.jsonl", &rows);
    let output =
        scratch.command(&format!("{args} --dataset @rows.jsonl")).env("JUDGE_API_KEY", KEY).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn holds_key(path: &std::path::Path) -> bool {
    match path.read_dir() {
        Ok(entries) => entries.flatten().any(|entry| holds_key(&entry.path())),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(KEY),
    }
}

#[test]
fn it_is_a_reward_or_a_score_and_what_it_cannot_score_is_counted() {
    let (url, seen) = server(|asked| match asked.contains("user: One?") && asked.contains("Uno") {
        true => (200, r#"{"reason": "Nearly.", "score": 3}"#.into()),
        false => (200, format!("No idea, {KEY}")),
    });
    let (scratch, judge) = (Scratch::new(), format!("judge:big --judge-url {url} --judge-rubric Spanish."));
    let (is_done, said) = run(&scratch, &format!("train {GRPO} --output-dir @out --reward {judge}"));
    assert!(
        is_done && said.contains("gave no score") && !said.contains(KEY) && !holds_key(&scratch.path("")),
        "{said}"
    );
    let metrics = &scratch.lines("out/metrics.jsonl")[0];
    assert!(metrics["rewards/judge/mean"] == 0.75 && metrics["rewards/judge/frac_unscored"] == 0.5);
    // What could not be read was asked once more.
    assert_eq!(seen.lock().unwrap().len(), 6);
    assert!(seen.lock().unwrap().iter().all(|request| {
        request["model"] == "big"
            && request["key"] == format!("Bearer {KEY}")
            && request.to_string().contains("Spanish.")
    }));

    let eval = "eval --device cpu --model qwen3 --max-completion-length 4 --wrong-rows @wrong.jsonl --json";
    let (is_done, said) = run(&scratch, &format!("{eval} --score {judge}"));
    assert!(is_done && said.contains("1 answer(s) got no score") && !said.contains("no effect"), "{said}");
    let printed = serde_json::Deserializer::from_str(&said).into_iter::<Value>().next().unwrap().unwrap();
    assert_eq!(printed["scores"]["judge"], 0.75);
}

#[test]
fn a_judge_that_is_of_no_use_stops_the_run() {
    let (refusing, rambling) =
        (server(|_| (401, format!("bad key {KEY}"))).0, server(|_| (200, "Hm.".into())).0);
    for (options, cause) in [
        (format!("--judge-url {refusing}"), "put a valid key in JUDGE_API_KEY"),
        (format!("--judge-url {rambling} --max-steps 3"), "scored none of its first 8"),
        (String::new(), "--judge-url"),
    ] {
        let scratch = Scratch::new();
        let (is_done, said) =
            run(&scratch, &format!("train {GRPO} --output-dir @out --reward judge {options}"));
        assert!(
            !is_done && said.contains(cause) && !said.contains(KEY) && !holds_key(&scratch.path("")),
            "{said}"
        );
    }
}
