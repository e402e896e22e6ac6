//! A Hub on loopback that takes uploads, with a second origin for storage, and faults on demand.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use serde_json::{Value, json};
use sha2::Digest;

use crate::http::{self, Request, Response};

/// May write to `me/` and `team/`.
pub const TOKEN: &str = "made-up-token";
/// May only read.
pub const READ_TOKEN: &str = "made-up-read-token";
/// A larger file is sent in parts of this size.
pub const CHUNK: usize = 20_000;

/// A request that has arrived.
pub struct Seen {
    /// As in `PUT /storage/<oid>/2`.
    pub line: String,
    /// Its bearer token.
    pub token: Option<String>,
}

/// What goes wrong with one request.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The request is refused with this status.
    Status(u16),
    /// The request takes effect, and the connection closes with no reply.
    LoseReply,
    /// No reply, for as long as the client waits.
    Stall,
}

/// A repository at its newest commit.
#[derive(Default)]
pub struct Repo {
    /// Whether it is private.
    pub private: bool,
    /// The contents, by path.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The summary of each commit.
    pub messages: Vec<String>,
}

/// All that the server holds.
#[derive(Default)]
pub struct State {
    /// By `owner/name`.
    pub repos: BTreeMap<String, Repo>,
    /// In the order of their arrival.
    pub seen: Vec<Seen>,
    /// Each strikes the next request whose line contains its string.
    pub faults: Vec<(&'static str, Fault)>,
    /// Makes every new repository public, as a server that misread the request would.
    pub ignores_visibility: bool,
    objects: BTreeMap<String, Vec<u8>>,
    /// By their ETags.
    parts: BTreeMap<String, Vec<u8>>,
    origins: [String; 2],
}

/// A running server.
pub struct WritableHub {
    /// The value for `HF_ENDPOINT`.
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// The hash by which LFS names a file, in hexadecimal.
pub fn sha256(contents: &[u8]) -> String {
    format!("{:x}", sha2::Sha256::digest(contents))
}

/// The hash by which git names a file, in hexadecimal.
pub fn git_hash(contents: &[u8]) -> String {
    let prefix = format!("blob {}\0", contents.len());
    format!("{:x}", sha1::Sha1::new_with_prefix(prefix).chain_update(contents).finalize())
}

impl WritableHub {
    /// Starts one with no repositories.
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let origins = [state.clone(), state.clone()].map(|state| {
            let address = http::serve(move |request| state.lock().unwrap().respond(&request));
            format!("http://{}", address.unwrap())
        });
        let endpoint = origins[0].clone();
        state.lock().unwrap().origins = origins;
        Self { endpoint, state }
    }

    /// Locks the server, which answers nothing meanwhile.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests so far whose lines contain `part`.
    pub fn count(&self, part: &str) -> usize {
        self.state().seen.iter().filter(|seen| seen.line.contains(part)).count()
    }

    /// The contents of `repo`, by path.
    pub fn files(&self, repo: &str) -> BTreeMap<String, Vec<u8>> {
        self.state().repos[repo].files.clone()
    }

    /// Writes a file without a commit, and creates `repo` if need be.
    pub fn put(&self, repo: &str, file: &str, contents: impl Into<Vec<u8>>) {
        self.state().repos.entry(repo.into()).or_default().files.insert(file.into(), contents.into());
    }
}

type Reply = (u16, Vec<u8>);

fn grant(value: Value) -> Reply {
    (200, value.to_string().into())
}

fn refuse(status: u16, words: &str) -> Reply {
    (status, json!({ "error": words }).to_string().into())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn goes_to_storage(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl Repo {
    /// The commit's id, which changes whenever the files do.
    pub fn head(&self) -> String {
        git_hash(
            self.files
                .iter()
                .map(|(name, bytes)| name.clone() + &sha256(bytes))
                .collect::<String>()
                .as_bytes(),
        )
    }

    fn hash(&self, name: &str) -> Option<String> {
        let bytes = self.files.get(name)?;
        Some(if goes_to_storage(name) && !bytes.is_empty() { sha256(bytes) } else { git_hash(bytes) })
    }

    fn tree(&self) -> Value {
        let entry = |(name, bytes): (&String, &Vec<u8>)| {
            let lfs = goes_to_storage(name).then(|| json!({ "oid": sha256(bytes), "size": bytes.len() }));
            json!({ "type": "file", "path": name, "oid": git_hash(bytes), "size": bytes.len(), "lfs": lfs })
        };
        self.files.iter().map(entry).collect()
    }

    fn advise(&self, offer: &Value) -> Value {
        let name = text(&offer["path"]);
        let is_ignored = self.files.get(".gitignore").is_some_and(|rules| rules == name.as_bytes());
        let mode = if goes_to_storage(name) { "lfs" } else { "regular" };
        json!({ "path": name, "uploadMode": mode, "shouldIgnore": is_ignored, "oid": self.hash(name) })
    }

    fn commit(&mut self, body: &[u8], objects: &BTreeMap<String, Vec<u8>>) -> Reply {
        let (mut files, mut message) = (self.files.clone(), None);
        for line in body.lines().map(|line| line.unwrap().parse::<Value>().unwrap()) {
            let value = &line["value"];
            let contents = match text(&line["key"]) {
                "header" => {
                    message = Some(text(&value["summary"]).to_owned());
                    continue;
                }
                "deletedFile" if files.remove(text(&value["path"])).is_some() => continue,
                "file" => base64::engine::general_purpose::STANDARD.decode(text(&value["content"])).ok(),
                "lfsFile" => objects.get(text(&value["oid"])).cloned(),
                _ => None,
            };
            let Some(contents) = contents else { return refuse(400, "a file is not there") };
            files.insert(text(&value["path"]).into(), contents);
        }
        self.files = files;
        self.messages.push(message.unwrap());
        grant(json!({ "commitOid": self.head() }))
    }
}

impl State {
    fn respond(&mut self, request: &Request) -> Response {
        let (line, body) = (format!("{} {}", request.method(), request.path()), &request.body);
        let token = request.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
        self.seen.push(Seen { line: line.clone(), token: token.map(String::from) });
        let fault = self.faults.iter().position(|(part, _)| line.contains(part));
        let (status, reply) = match fault.map(|index| self.faults.remove(index).1) {
            None => self.answer(&line, token, body),
            Some(Fault::Status(status)) => refuse(status, &format!("no luck for {}", token.unwrap_or("you"))),
            Some(Fault::LoseReply) => {
                self.answer(&line, token, body);
                return Response::raw("");
            }
            Some(Fault::Stall) => return Response::raw("").then_stall(),
        };
        Response::new(status, &format!("etag: \"{}\"\nretry-after: 0", sha256(body)), reply)
    }

    fn answer(&mut self, line: &str, token: Option<&str>, body: &[u8]) -> Reply {
        let (method, path) = line.split_once(" /").unwrap();
        let path: Vec<_> = path.split('?').next().unwrap().split('/').collect();
        let request: Value = serde_json::from_slice(body).unwrap_or_default();
        match (method, &path[..]) {
            ("PUT", ["storage", oid]) => self.store(oid, body.into()),
            ("PUT", ["storage", _, _]) => {
                self.parts.insert(format!("\"{}\"", sha256(body)), body.into());
                grant(json!({}))
            }
            ("POST", ["storage", oid]) => {
                let parts = (1..).zip(request["parts"].as_array().unwrap());
                let parts = parts.filter(|(number, part)| part["partNumber"] == *number);
                let whole = parts.flat_map(|(_, part)| self.parts[text(&part["etag"])].clone()).collect();
                self.store(oid, whole)
            }
            _ if token != Some(TOKEN) && token != Some(READ_TOKEN) => refuse(401, "Invalid credentials"),
            ("GET", ["api", "whoami-v2"]) => {
                let role = if token == Some(TOKEN) { "write" } else { "read" };
                grant(json!({ "name": "me", "auth": { "accessToken": { "role": role } } }))
            }
            ("POST", ["api", "repos", "create"]) => self.create(&request),
            ("POST", [_, _, "info", "lfs", "objects", "batch"]) => self.negotiate(&request["objects"][0]),
            ("POST", ["verify"]) if self.objects.contains_key(text(&request["oid"])) => grant(json!({})),
            (_, ["api", "models", owner, name, route @ ..] | [owner, name, route @ ..]) => {
                let id = format!("{owner}/{name}");
                let Some(repo) = self.repos.get_mut(&id) else { return refuse(404, "no such repository") };
                match route {
                    [] => grant(json!({ "id": id, "private": repo.private })),
                    ["revision", "main"] => grant(json!({ "sha": repo.head() })),
                    ["tree", commit] if *commit == repo.head() => grant(repo.tree()),
                    ["resolve", commit, file] if *commit == repo.head() => (200, repo.files[*file].clone()),
                    _ if !["me", "team"].contains(owner) => refuse(403, "not yours"),
                    ["auth-check", "write"] => grant(json!({})),
                    ["preupload", "main"] => {
                        let offers = request["files"].as_array().unwrap().iter().rev();
                        grant(json!({ "files": offers.map(|offer| repo.advise(offer)).collect::<Value>() }))
                    }
                    ["commit", "main"] => repo.commit(body, &self.objects),
                    _ => refuse(404, "no such route"),
                }
            }
            _ => refuse(404, "no such route"),
        }
    }

    fn create(&mut self, request: &Value) -> Reply {
        let id = format!("{}/{}", text(&request["organization"]), text(&request["name"]));
        if !id.starts_with("me/") && !id.starts_with("team/") {
            return refuse(403, "you have no rights in this namespace");
        } else if self.repos.contains_key(&id) {
            return refuse(409, "it exists");
        }
        let private = request["visibility"] == "private" && !self.ignores_visibility;
        self.repos.insert(id, Repo { private, ..Repo::default() });
        grant(json!({}))
    }

    fn negotiate(&self, object: &Value) -> Reply {
        let ([hub, storage], oid) = (&self.origins, text(&object["oid"]));
        let (href, size) = (format!("{storage}/storage/{oid}"), object["size"].as_u64().unwrap() as usize);
        let mut header = json!({ "chunk_size": CHUNK.to_string() });
        (1..=size.div_ceil(CHUNK))
            .for_each(|number| header[number.to_string()] = json!(format!("{href}/{number}")));
        let upload = json!({ "href": href, "header": (size > CHUNK).then_some(header) });
        let actions = json!({ "upload": upload, "verify": { "href": format!("{hub}/verify") } });
        let actions = (!self.objects.contains_key(oid)).then_some(actions);
        grant(json!({ "objects": [{ "oid": oid, "size": size, "actions": actions }] }))
    }

    fn store(&mut self, oid: &str, bytes: Vec<u8>) -> Reply {
        if sha256(&bytes) != oid {
            return refuse(400, "the hash is wrong");
        }
        self.objects.insert(oid.into(), bytes);
        grant(json!({}))
    }
}
