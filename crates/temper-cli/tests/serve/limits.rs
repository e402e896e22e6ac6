//! What the server refuses, and how it stops.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use serde_json::{Value, json};
use trainer::{ApiKey, ServerOptions};

use crate::common::{Scratch, copy_fixture, edit};
use crate::{CHAT, Server, TEXT, chat, rest, with};

fn request(path: &str, headers: &str, body: &str) -> String {
    format!(
        "POST {path} HTTP/1.1\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[track_caller]
fn assert_refused(reply: &str, status: u16, code: &str) {
    let is_right =
        reply.starts_with(&format!("HTTP/1.1 {status} ")) && reply.contains(&format!(r#""code":"{code}""#));
    assert!(is_right, "{reply}");
}

#[test]
fn each_bad_parameter_is_refused_by_name() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--model qwen3 --cache-memory 1");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]);
    let strict = json!([{"type": "function", "function": {"name": "f", "strict": true}}]);
    for (path, change, param, code) in [
        (CHAT, json!({"model": "gpt"}), "model", "model_not_found"),
        (CHAT, json!({"frequency_penalty": 0.5}), "frequency_penalty", "unsupported_parameter"),
        (
            CHAT,
            json!({"response_format": {"type": "json_object"}}),
            "response_format",
            "unsupported_parameter",
        ),
        (CHAT, json!({"temprature": 0}), "temprature", "unsupported_parameter"),
        (CHAT, json!({"echo": true}), "echo", "unsupported_parameter"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice", "unsupported_parameter"),
        (CHAT, json!({"tools": strict}), "tools[0].function.strict", "unsupported_parameter"),
        (CHAT, json!({"messages": image}), "messages[0].content", "unsupported_parameter"),
        (CHAT, json!({"messages": null}), "messages", "missing_required_parameter"),
        (CHAT, json!({"messages": []}), "messages", "invalid_value"),
        (CHAT, json!({"messages": [7]}), "messages[0].role", "invalid_value"),
        (CHAT, json!({"temperature": -1}), "temperature", "invalid_value"),
        (CHAT, json!({"n": 129}), "n", "invalid_value"),
        (CHAT, json!({"seed": 1.5}), "seed", "invalid_value"),
        (CHAT, json!({"max_tokens": 0}), "max_tokens", "invalid_value"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs", "invalid_value"),
        (CHAT, json!({"stop": vec!["a"; 17]}), "stop", "invalid_value"),
        (CHAT, json!({"max_completion_tokens": 512}), "messages", "context_length_exceeded"),
        (CHAT, json!({"max_tokens": 400, "n": 6}), "messages", "context_length_exceeded"),
        (TEXT, json!({"prompt": vec![5; 512]}), "prompt", "context_length_exceeded"),
        (TEXT, json!({"prompt": [300]}), "prompt", "invalid_value"),
        (TEXT, json!({"prompt": ""}), "prompt", "invalid_value"),
        (TEXT, json!({"prompt": vec!["a"; 129], "n": 2}), "prompt", "invalid_value"),
    ] {
        let body = if path == CHAT { with(&chat("Hi"), change) } else { change };
        let (status, text) = server.post(path, &body);
        let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
        assert_eq!(
            json!([error["param"], error["code"], error["type"]]),
            json!([param, code, "invalid_request_error"])
        );
        assert_eq!(status, if param == "model" { 404 } else { 400 });
    }
    // With no length asked for, a completion gets the room that there is.
    let reply =
        server.ask(TEXT, &json!({"prompt": vec![5; 511], "seed": -1, "user": "me", "logit_bias": {}}));
    assert_eq!(reply["usage"]["total_tokens"], 512);
}

#[test]
fn bad_http_is_refused_and_the_rest_of_http_works() {
    let (scratch, host) = (Scratch::new(), "host: localhost\r\n");
    let server = Server::start(&scratch, "--model qwen3");
    let (large, long) = (" ".repeat((4 << 20) + 1), format!("{host}x: {}\r\n", "x".repeat(33 << 10)));
    let chunked = |body: &str| {
        let head = format!("POST {TEXT} HTTP/1.1\r\n{host}connection: close\r\ntransfer-encoding: chunked");
        format!("{head}\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len())
    };
    for (request, status, code) in [
        (request(CHAT, host, "{"), 400, "invalid_json"),
        (request(CHAT, host, &"[".repeat(100_000)), 400, "invalid_json"),
        (request(CHAT, host, &large), 413, "request_too_large"),
        (chunked(&large), 413, "request_too_large"),
        (chunked("{}").replace("\r\n2\r\n", "\r\nzz\r\n"), 400, "invalid_http"),
        (request(CHAT, &long, ""), 431, "headers_too_large"),
        (request("/v1/embeddings", host, "{}"), 404, "unknown_url"),
        (request("/v1/models", host, "{}"), 405, "method_not_allowed"),
        ("\u{16}\u{3}\u{1} not http\r\n\r\n".into(), 400, "invalid_http"),
    ] {
        assert_refused(&server.exchange(&request), status, code);
    }

    let body = r#"{"prompt": "Hi", "max_tokens": 1}"#;
    assert!(server.exchange(&chunked(body)).starts_with("HTTP/1.1 200"));
    let two = request(TEXT, host, body).replace("connection: close\r\n", "") + &request(TEXT, host, body);
    assert_eq!(server.exchange(&two).matches("HTTP/1.1 200").count(), 2);
    let waiting = request(TEXT, "host: localhost\r\nexpect: 100-continue\r\n", body);
    let (mut stream, mut interim) = (server.send(waiting.strip_suffix(body).unwrap()), [0; 12]);
    stream.read_exact(&mut interim).and_then(|()| stream.write_all(body.as_bytes())).unwrap();
    assert!(&interim == b"HTTP/1.1 100" && rest(stream).contains("HTTP/1.1 200"));
}

#[test]
fn web_pages_and_callers_without_the_key_are_kept_out() {
    let (scratch, body) = (Scratch::new(), r#"{"prompt": "Hi", "max_tokens": 1}"#);
    let server = Server::start(&scratch, "--model qwen3");
    let ask = |server: &Server, headers: &str| server.exchange(&request(TEXT, headers, body));
    for host in ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"] {
        assert!(ask(&server, &format!("host: {host}\r\n")).starts_with("HTTP/1.1 200"), "{host}");
    }
    for headers in
        ["", "host: page.example\r\n", "host: localhost.page.example\r\n", "host: 127.0.0.1.example\r\n"]
    {
        assert_refused(&ask(&server, headers), 403, "host_not_allowed");
    }
    for page in ["origin: https://page.example", "origin: null", "sec-fetch-site: cross-site"] {
        assert_refused(&ask(&server, &format!("host: localhost\r\n{page}\r\n")), 403, "origin_not_allowed");
    }

    let server =
        Server::start_with(&scratch, "--model qwen3", |command| command.env("TEMPER_API_KEY", "sesame"));
    for sent in [
        "",
        "authorization: Bearer sesam\r\n",
        "authorization: Bearer sesame1\r\n",
        "authorization: sesame\r\n",
    ] {
        assert_refused(&ask(&server, &format!("host: localhost\r\n{sent}")), 401, "invalid_api_key");
    }
    assert!(
        ask(&server, "host: proxy.example\r\nauthorization: bearer sesame\r\n").starts_with("HTTP/1.1 200")
    );
    server.wait_for_log("200: qwen3", 1);
    assert!(!server.log().contains("sesam"));
}

#[test]
fn faults_in_the_options_show_before_anything_is_served() {
    let scratch = Scratch::new();
    let mut open = ServerOptions::default();
    open.host = Ipv4Addr::UNSPECIFIED.into();
    assert!(open.validate().unwrap_err().to_string().contains("put an API key in TEMPER_API_KEY"));
    open.api_key = Some(ApiKey::new("sesame").unwrap());
    assert!(open.validate().is_ok() && !format!("{open:?}").contains("sesame"));

    let serve = "serve --device cpu --port 0";
    scratch.fail(
        &format!("{serve} --adapter qwen3/adapter --adapter llama/adapter"),
        2,
        "--model: qwen3/adapter was",
    );
    scratch.fail(&format!("{serve} --adapter variants/dora variants/dora"), 2, "two models are called dora");
    scratch.fail(&format!("{serve} --model qwen3 --served-model-name a b"), 2, "2 names for 0 adapter(s)");
    let server = Server::start(&scratch, "--model qwen3");
    let port = server.address.rsplit(':').next().unwrap();
    scratch.fail(&format!("serve --model qwen3 --port {port}"), 2, "--port: cannot listen");
}

/// A server whose model never stops by itself, and whose cache holds one such answer.
fn endless<'a>(scratch: &'a Scratch, options: &str) -> Server<'a> {
    copy_fixture(scratch, "qwen3", "endless");
    edit(scratch, "endless/config.json", |config| config["eos_token_id"] = Value::Null);
    edit(scratch, "endless/tokenizer_config.json", |config| config["eos_token"] = Value::Null);
    std::fs::remove_file(scratch.path("endless/generation_config.json")).unwrap();
    let template = "{{messages[0].content}}";
    Server::start(
        scratch,
        &format!(
            "--model @endless --chat-template {template} --max-length 1000000 --cache-memory 512 {options}"
        ),
    )
}

/// A stream whose first token has come.
fn begin(server: &Server, tokens: usize) -> TcpStream {
    let body = json!({"prompt": "Hi", "max_tokens": tokens, "stream": true}).to_string();
    let (mut stream, mut read) = (server.send(&request(TEXT, "host: localhost\r\n", &body)), Vec::new());
    while !read.ends_with(b"}\n\n") {
        read.push(0);
        stream.read_exact(read.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    stream
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_place_and_its_cache() {
    let scratch = Scratch::new();
    let server = endless(&scratch, "--max-requests 2");
    let (running, short) = (begin(&server, 900_000), json!({"prompt": "Hi", "max_tokens": 1}));
    let long = with(&short, json!({"max_tokens": 900_000})).to_string();
    // Its place is taken by the time that it is told to go on.
    let mut waiting = server.send(&request(TEXT, "host: localhost\r\nexpect: 100-continue\r\n", &long));
    waiting.read_exact(&mut [0; 25]).unwrap();
    assert_refused(
        &server.exchange(&request(TEXT, "host: localhost\r\n", &short.to_string())),
        429,
        "queue_full",
    );

    drop((waiting, running));
    server.wait_for_log("the client left", 2);
    begin(&server, 900_000);
}

#[cfg(target_os = "linux")]
#[test]
fn a_cache_of_512_mib_takes_no_memory_until_it_is_used() {
    let scratch = Scratch::new();
    let server = endless(&scratch, "");
    server.ask(TEXT, &json!({"prompt": "Hi"}));
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 256 << 10, "{peak}");
}

#[cfg(unix)]
#[test]
fn a_signal_lets_requests_finish_for_a_time() {
    let scratch = Scratch::new();
    let mut server = endless(&scratch, "");
    let body = r#"{"prompt": "Hi", "max_tokens": 3}"#;
    let head = request(TEXT, "host: localhost\r\nexpect: 100-continue\r\n", body).replace(body, "");
    let (long, _idle, mut short) = (begin(&server, 900_000), server.send(""), server.send(&head));
    short.read_exact(&mut [0; 25]).unwrap();
    let kill = format!("kill -s TERM {}", server.child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    server.wait_for_log("stopping; 2 request(s)", 1);

    short.write_all(body.as_bytes()).unwrap();
    assert!(rest(short).contains(r#""completion_tokens":3"#));
    let cut = rest(long);
    assert!(cut.contains(r#""code":"shutting_down""#) && !cut.contains("[DONE]"));
    assert!(server.child.wait().unwrap().success());
}
