//! Adapters that change the embedding, the head and the number of tokens, side by side over one base.

use serde_json::json;

use crate::common::{Scratch, assert_near, fixtures, read_json};
use crate::{Server, TEXT};

#[test]
fn each_predicts_as_in_peft_and_has_only_its_own_tokens() {
    let stored = read_json(&fixtures().join("adapters.json"));
    let cases: Vec<_> =
        stored["cases"].as_array().unwrap().iter().filter(|own| own["model"] == "qwen2").collect();
    let folders: Vec<_> = cases.iter().map(|case| case["adapter"].as_str().unwrap()).collect();
    let scratch = Scratch::new();
    let options = format!("--model qwen2 --quantization none --dtype f32 --adapter {}", folders.join(" "));
    let server = Server::start(&scratch, &options);
    assert!(cases.len() >= 6);
    for (case, folder) in cases.iter().zip(folders) {
        let (next, name) = (&case["next"], folder.trim_start_matches("adapters/"));
        for (token, expected) in
            [(3, &next["first"][3]), (next["count"].as_u64().unwrap() - 1, &next["last"][3])]
        {
            let prompt = [next["ids"].as_array().unwrap().clone(), vec![json!(token)]].concat();
            let request =
                json!({"model": name, "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0});
            let answer = server.ask(TEXT, &request);
            let found = &answer["choices"][0]["logprobs"]["token_logprobs"][prompt.len() - 1];
            assert_near(found, expected, 1e-5);
        }
    }
    for name in ["qwen2", "whole-parts"] {
        let (status, answer) =
            server.post(TEXT, &json!({"model": name, "prompt": [5, 301], "max_tokens": 1}));
        assert!(status == 400 && answer.contains("no token 301"), "{answer}");
    }
}
