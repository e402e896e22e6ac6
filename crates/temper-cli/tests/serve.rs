//! `temper serve` on loopback.

mod common;

mod serve {
    mod adapters;
    mod answers;
    mod limits;
}

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use common::Scratch;
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const PATIENCE: Duration = Duration::from_secs(120);

/// It runs for as long as this lives.
struct Server<'a> {
    child: Child,
    address: String,
    agent: ureq::Agent,
    scratch: &'a Scratch,
}

impl<'a> Server<'a> {
    fn start(scratch: &'a Scratch, options: &str) -> Self {
        Self::start_with(scratch, options, |command| command.env_remove("TEMPER_API_KEY"))
    }

    fn start_with(scratch: &'a Scratch, options: &str, change: fn(&mut Command) -> &mut Command) -> Self {
        let mut command = scratch.command(&format!("serve --device cpu --port 0 {options}"));
        change(&mut command).stdout(Stdio::piped()).stderr(File::create(scratch.path("log")).unwrap());
        let (mut child, mut url) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        let address = url.trim_start_matches("http://").replace("/v1\n", "");
        let server = Self { child, address, agent, scratch };
        assert!(server.address.starts_with("127.0.0.1:"), "{url}{}", server.log());
        server
    }

    fn log(&self) -> String {
        fs::read_to_string(self.scratch.path("log")).unwrap()
    }

    #[track_caller]
    fn wait_for_log(&self, words: &str, count: usize) {
        let began = Instant::now();
        while self.log().matches(words).count() < count {
            assert!(began.elapsed() < PATIENCE, "no {words:?} in {}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn post(&self, path: &str, body: &Value) -> (u16, String) {
        let mut reply =
            self.agent.post(format!("http://{}{path}", self.address)).send(body.to_string()).unwrap();
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    #[track_caller]
    fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.post(path, body);
        assert_eq!(status, 200, "{body}\n{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The chunks of a stream that ends well.
    #[track_caller]
    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (_, text) = self.post(path, &with(body, json!({"stream": true})));
        let events = text.strip_suffix("data: [DONE]\n\n").expect(&text).split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// A connection on which these bytes have been sent.
    fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(request.as_bytes())).unwrap();
        stream
    }

    /// All that comes back before the server closes the connection.
    fn exchange(&self, request: &str) -> String {
        rest(self.send(request))
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

fn rest(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

fn chat(question: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}]})
}

fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The pieces at `pointer` in the chunks of the choice `index`.
fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}
