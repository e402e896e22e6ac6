//! What the server answers.

use std::fs;

use serde_json::{Value, json};
use trainer::chat_data::{ChatTokenizer, SpecialTokens, TemplateOptions};

use crate::common::{Scratch, assert_near, fixtures, read_json};
use crate::{CHAT, Server, TEXT, chat, joined, with};

fn content(reply: &Value, index: usize) -> &str {
    reply["choices"][index]["message"]["content"].as_str().unwrap()
}

fn generated(scratch: &Scratch, options: &str) -> String {
    scratch.succeed(&format!("generate --device cpu {options}")).0.strip_suffix('\n').unwrap().into()
}

#[test]
fn a_greedy_answer_is_that_of_transformers() {
    let (scratch, cases) = (Scratch::new(), read_json(&fixtures().join("expected.json")));
    let greedy = &cases["cases"][0]["greedy"];
    let server = Server::start(
        &scratch,
        "--model llama --adapter llama/adapter --dtype f32 --quantization none --served-model-name a",
    );
    let [prompt, new] = ["prompt_ids", "new_ids"].map(|key| {
        Vec::<u32>::from_iter(greedy[key].as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as u32))
    });
    let tokenizer = ChatTokenizer::load(fixtures().join("llama"), &TemplateOptions::default()).unwrap();
    let expected = tokenizer.decode(&new, SpecialTokens::Skip).unwrap();
    let settings = json!({"temperature": 0, "max_tokens": new.len(), "top_p": 0.5, "presence_penalty": 0.0});

    let reply = server.ask(CHAT, &with(&chat(greedy["prompt"].as_str().unwrap()), settings.clone()));
    assert_eq!((content(&reply, 0), &reply["choices"][0]["finish_reason"]), (&*expected, &json!("length")));
    let total = prompt.len() + new.len();
    let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": new.len(), "total_tokens": total});
    assert_eq!((&reply["usage"], &reply["object"]), (&usage, &json!("chat.completion")));
    let reply = server.ask(TEXT, &with(&settings, json!({"prompt": [&prompt[3..], &prompt]})));
    assert_eq!((&reply["choices"][1]["text"], &reply["choices"][1]["index"]), (&json!(expected), &json!(1)));
}

/// Each model at once, with a cache so small that requests wait, gives what `generate` does alone.
fn assert_served_together(base: &str, adapters: &[&str]) {
    let scratch = Scratch::new();
    let names: Vec<_> = (0..=adapters.len()).map(|index| format!("m/{index}")).collect();
    let options = format!("--adapter {} --served-model-name {}", adapters.join(" "), names.join(" "));
    let server = Server::start(&scratch, &format!("--model {base} --cache-memory 1 {options}"));
    let listed = server.exchange("GET /v1/models HTTP/1.0\r\nhost: localhost\r\n\r\n");
    let listed: Value = serde_json::from_str(listed.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert!(listed["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).eq(&names));
    assert!(
        server.exchange("GET /v1/models/m%2F1 HTTP/1.0\r\nhost: localhost\r\n\r\n").contains(r#""id":"m/1""#)
    );

    let sampling = "Hello --max-new-tokens 24 --temperature 1.5 --top-k 50 --top-p 0.9 --seed 5";
    let flags = adapters.iter().map(|adapter| format!("--adapter {adapter}")).chain([String::new()]);
    let expected: Vec<_> =
        flags.map(|flag| generated(&scratch, &format!("--model {base} {flag} {sampling}"))).collect();
    assert!(expected.windows(2).all(|pair| pair[0] != pair[1]));
    let body = json!({"max_tokens": 24, "temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": 5});
    let (body, server) = (&with(&chat("Hello"), body), &server);
    std::thread::scope(|scope| {
        for (n, (name, expected)) in (1..=12).zip(names.iter().zip(&expected).cycle()) {
            scope.spawn(move || {
                let body = with(body, json!({"model": name, "n": n}));
                let (reply, chunks) = (server.ask(CHAT, &body), server.stream(CHAT, &body));
                assert_eq!(content(&reply, 0), expected, "{name}");
                assert!(n == 1 || content(&reply, n - 1) != expected);
                (0..n).for_each(|index| {
                    assert_eq!(joined(&chunks, index, "/delta/content"), content(&reply, index))
                });
            });
        }
    });
}

#[test]
fn adapters_of_every_kind_and_their_base_share_a_batch() {
    // Two DoRA adapters must not share the lengths that each works out.
    let scratch = Scratch::new();
    scratch.succeed(
        "train --device cpu --model qwen2 --dataset chats.jsonl --use-dora --max-steps 3 --learning-rate 0.05 \
         --output-dir @dora",
    );
    let dora = scratch.path("dora");
    assert_served_together("qwen2", &["variants/dora", dora.to_str().unwrap(), "variants/tied-tokens"]);
}

#[test]
fn a_hybrid_s_states_are_shared_out_too() {
    assert_served_together("qwen3_5", &["qwen3_5/adapter"]);
}

#[test]
fn a_stop_string_ends_only_its_own_choice_and_no_part_of_it_is_streamed() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--model qwen3");
    let body = with(&chat("Hello"), json!({"max_tokens": 40, "seed": 1, "n": 2}));
    let uncut = server.ask(CHAT, &body);
    let stop: String = content(&uncut, 0).chars().skip(10).take(6).collect();
    let body = with(&body, json!({"stop": ["never said", stop], "stream_options": {"include_usage": true}}));
    let (reply, chunks) = (server.ask(CHAT, &body), server.stream(CHAT, &body));
    let expected: String = content(&uncut, 0).chars().take(10).collect();
    assert_eq!([content(&reply, 0), content(&reply, 1)], [&expected, content(&uncut, 1)]);
    assert_eq!(
        [joined(&chunks, 0, "/delta/content"), joined(&chunks, 0, "/finish_reason")],
        [&expected, "stop"]
    );
    assert_eq!(joined(&chunks, 0, "/delta/role"), "assistant");
    assert_eq!(chunks.last().unwrap()["usage"], reply["usage"]);
    assert!(reply["usage"]["completion_tokens"].as_u64() < uncut["usage"]["completion_tokens"].as_u64());
}

#[test]
fn log_probabilities_are_those_that_eval_finds() {
    let (scratch, text) = (Scratch::new(), "The sky is blue, naïvely. ".repeat(14));
    fs::write(scratch.path("text.jsonl"), json!({"text": text}).to_string()).unwrap();
    let model = "--model qwen3 --adapter qwen3/adapter --dtype f32";
    let evaluation = scratch.json(&format!("eval --json --device cpu {model} --dataset @text.jsonl"));
    let server = Server::start(&scratch, &format!("{model} --served-model-name a"));
    let numbers = |list: &Value| Vec::from_iter(list.as_array().unwrap().iter().filter_map(Value::as_f64));

    // The prompt takes several pieces, and `eval` ends a text with EOS.
    let prompt = format!("{text}<|im_end|>");
    let reply = server.ask(TEXT, &json!({"prompt": prompt, "echo": true, "logprobs": 2, "max_tokens": 0}));
    let (choice, listed) = (&reply["choices"][0], &reply["choices"][0]["logprobs"]);
    let scores = numbers(&listed["token_logprobs"]);
    assert!(choice["text"] == prompt && listed["token_logprobs"][0].is_null() && scores.len() > 256);
    assert_eq!(evaluation["num_tokens"], scores.len());
    assert_near(&json!(-scores.iter().sum::<f64>() / scores.len() as f64), &evaluation["loss"], 1e-5);
    assert_eq!(listed["text_offset"][scores.len()], text.chars().count());

    // A drawn token has the log-probability that it gets as part of a prompt.
    let drawn =
        server.ask(TEXT, &json!({"prompt": [5, 6], "logprobs": 0, "max_tokens": 1, "temperature": 0}));
    let drawn = &drawn["choices"][0]["logprobs"];
    let all = Vec::from_iter((0..256).map(|token| [5, 6, token]));
    let scored = server.ask(TEXT, &json!({"prompt": all, "echo": true, "logprobs": 0, "max_tokens": 0}));
    let mut scored = scored["choices"].as_array().unwrap().iter().map(|choice| &choice["logprobs"]);
    let same = scored.find(|listed| listed["tokens"][2] == drawn["tokens"][0]).unwrap();
    assert_near(&drawn["token_logprobs"][0], &same["token_logprobs"][2], 1e-4);

    let body = json!({"temperature": 0, "max_tokens": 6, "logprobs": true, "top_logprobs": 3});
    let reply = server.ask(CHAT, &with(&chat("Hello"), body));
    let (tokens, mut bytes) = (reply["choices"][0]["logprobs"]["content"].as_array().unwrap(), Vec::new());
    for token in tokens {
        let top = token["top_logprobs"].as_array().unwrap();
        assert!(top.len() == 3 && top[0]["token"] == token["token"] && top[0]["logprob"] == token["logprob"]);
        bytes.extend(numbers(&token["bytes"]).into_iter().map(|byte| byte as u8));
    }
    assert_eq!((tokens.len(), &*String::from_utf8_lossy(&bytes)), (6, content(&reply, 0)));
}

#[test]
fn an_adapter_calls_tools_as_it_was_taught_with_its_own_template_and_system_prompt() {
    let scratch = Scratch::new();
    let template = "{% for m in messages %}<|im_start|>{{ m.role[0] }}\
        {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
        {% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\
        {% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}";
    fs::write(scratch.path("template.jinja"), template).unwrap();
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let call = json!({"type": "function", "function": {"name": "f", "arguments": {"x": 1}}});
    let messages = json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "So", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "Seven"},
    ]);
    fs::write(scratch.path("row.jsonl"), json!({"messages": messages, "tools": tools}).to_string()).unwrap();
    scratch.succeed(
        "train --device cpu --model qwen3 --dataset @row.jsonl --chat-template @template.jinja --system-prompt Zyx \
         --lora-r 32 --learning-rate 0.01 --max-steps 120 --batch-size 1 --output-dir @agent",
    );
    let server = Server::start(&scratch, "--adapter @agent");
    let mut body = with(&chat("Go"), json!({"model": "agent", "tools": tools, "temperature": 0}));

    let (reply, chunks) = (server.ask(CHAT, &body), server.stream(CHAT, &body));
    let (choice, message) = (&reply["choices"][0], &reply["choices"][0]["message"]);
    let function = json!({"name": "f", "arguments": "{\"x\":1}"});
    assert_eq!(
        json!([message["reasoning_content"], message["content"], message["tool_calls"][0]["function"]]),
        json!(["Hm", "So", function])
    );
    assert_eq!(choice["finish_reason"], "tool_calls");
    let parts = ["/delta/reasoning_content", "/delta/content", "/delta/tool_calls/0/function/arguments"];
    assert_eq!(parts.map(|part| joined(&chunks, 0, part)), ["Hm", "So", "{\"x\":1}"]);
    let single = server.ask(CHAT, &with(&body, json!({"parallel_tool_calls": false})));
    assert_eq!(single["usage"]["total_tokens"], reply["usage"]["total_tokens"].as_u64().unwrap() - 1);

    let prompt = server
        .ask(TEXT, &json!({"prompt": "<|im_start|>sZyx<|im_end|><|im_start|>uGo<|im_end|><|im_start|>a"}));
    assert_eq!(reply["usage"]["prompt_tokens"], prompt["usage"]["prompt_tokens"]);
    // The base has its own template, which knows no tools.
    let (status, refusal) = server.post(CHAT, &with(&body, json!({"model": "qwen3"})));
    assert!(status == 400 && refusal.contains(r#""param":"tools""#), "{refusal}");

    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "7"});
    body["messages"].as_array_mut().unwrap().extend([message.clone(), result]);
    let reply = server.ask(CHAT, &body);
    assert_eq!((content(&reply, 0), &reply["choices"][0]["finish_reason"]), ("Seven", &json!("stop")));
}
