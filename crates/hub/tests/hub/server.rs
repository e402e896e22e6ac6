//! A Hub on loopback with one repository, a second origin for its large files, and faults on demand.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use hub::HubOptions;
use serde_json::json;
use tempfile::TempDir;
use test_support::http::{self, Response};
use test_support::writable_hub::{git_hash, sha256};

pub const NAME: &str = "owner/tiny";
const PAGE_SIZE: usize = 3;

#[derive(Debug, Clone)]
pub struct Request {
    pub to_storage: bool,
    pub path: String,
    pub authorization: Option<String>,
    pub range: Option<usize>,
}

/// What goes wrong with one download of a large file.
pub enum Fault {
    CutAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    FlipByte,
    Status(u16),
    /// A status and a header.
    Refuse(u16, &'static str),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    pub faults: VecDeque<Fault>,
    /// A status and a header with which to answer every request whose path contains the first string.
    pub refusal: Option<(&'static str, u16, &'static str)>,
    /// Replaces the hashes of large files in the listing.
    pub listed_hash: Option<&'static str>,
    /// The same for their sizes.
    pub listed_size: Option<u64>,
}

pub struct Hub {
    state: Arc<Mutex<State>>,
    pub options: HubOptions,
    _cache: TempDir,
}

impl Hub {
    pub fn with_files(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, contents)| (name.to_owned(), contents.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let address = serve(&state, Some(serve(&state, None)));
        let cache = tempfile::tempdir().unwrap();
        let mut options = HubOptions::new(cache.path().join("hub"));
        options.endpoint = format!("http://{address}/");
        options.retries = 0;
        Self { state, options, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The offset of each request for a large file so far.
    pub fn transfers(&self) -> Vec<usize> {
        let state = self.state();
        state
            .requests
            .iter()
            .filter(|request| request.to_storage)
            .map(|request| request.range.unwrap_or(0))
            .collect()
    }
}

/// Starts the Hub if `storage` is given, and else the storage server.
fn serve(state: &Arc<Mutex<State>>, storage: Option<SocketAddr>) -> SocketAddr {
    let state = Arc::clone(state);
    let answer = move |request: http::Request| {
        let start = |range: &str| range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
        let request = Request {
            to_storage: storage.is_none(),
            path: request.path().to_owned(),
            authorization: request.header("authorization").map(str::to_owned),
            range: request.header("range").map(start),
        };
        state.lock().unwrap().answer(request, storage)
    };
    http::serve(answer).unwrap()
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".parquet")
}

impl State {
    /// Changes whenever the files do.
    pub fn commit(&self) -> String {
        git_hash(format!("{:?}", self.files).as_bytes())
    }

    fn answer(&mut self, request: Request, storage: Option<SocketAddr>) -> Response {
        self.requests.push(request.clone());
        let path = request.path.replace("%20", " ");
        if let Some((_, status, header)) = self.refusal.filter(|refusal| path.contains(refusal.0)) {
            return Response::new(status, header, "");
        }
        let Some(storage) = storage else { return self.transfer(&path[1..], request.range) };
        if let Some(file) = path.strip_prefix("/small/") {
            return Response::new(200, "", self.files[file].clone());
        }
        let Some((_, rest)) = path.split_once(&format!("/{NAME}/")) else {
            return Response::new(401, "x-error-message: Invalid username or password.", "");
        };
        let commit = self.commit();
        match rest.split_once('/').unwrap() {
            ("revision", "main" | "refs%2Fpr%2F1") => {
                Response::new(200, "", json!({ "sha": commit }).to_string())
            }
            ("tree", query) if query.starts_with(&commit) => self.page(&path),
            ("resolve", file) if file.starts_with(&commit) => {
                let file = request.path.split_once(&commit).unwrap().1;
                let origin = if is_large(file) { format!("http://{storage}") } else { "/small".to_owned() };
                Response::new(307, &format!("location: {origin}{file}"), "")
            }
            _ => Response::new(404, "x-error-code: RevisionNotFound", ""),
        }
    }

    fn page(&self, path: &str) -> Response {
        let (path, first) =
            path.split_once("&cursor=").map_or((path, 0), |(path, at)| (path, at.parse().unwrap()));
        let files = self.files.iter().skip(first).take(PAGE_SIZE).map(|(name, contents)| {
            let hash = self.listed_hash.map_or_else(|| sha256(contents), str::to_owned);
            let lfs = is_large(name)
                .then(|| json!({ "oid": hash, "size": self.listed_size.unwrap_or(contents.len() as u64) }));
            let oid = git_hash(contents);
            json!({ "type": "file", "path": name, "oid": oid, "size": contents.len(), "lfs": lfs })
        });
        let folder = json!({ "type": "directory", "path": "folder.json", "oid": git_hash(b""), "size": 0 });
        let next = first + PAGE_SIZE;
        let link = (next < self.files.len()).then(|| format!("link: <{path}&cursor={next}>; rel=\"next\""));
        Response::new(
            200,
            &link.unwrap_or_default(),
            json!(files.chain([folder]).collect::<Vec<_>>()).to_string(),
        )
    }

    fn transfer(&mut self, file: &str, range: Option<usize>) -> Response {
        let (contents, fault) = (&self.files[file], self.faults.pop_front());
        let (status, header, mut body) = match range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) {
            Some(start) => {
                let header =
                    format!("content-range: bytes {start}-{}/{}", contents.len() - 1, contents.len());
                (206, header, contents[start..].to_vec())
            }
            None => (200, String::new(), contents.clone()),
        };
        if matches!(fault, Some(Fault::FlipByte)) {
            body[0] ^= 1;
        }
        let response = Response::new(status, &header, body);
        match fault {
            Some(Fault::CutAfter(bytes)) => response.cut_after(bytes),
            Some(Fault::StallAfter(bytes)) => response.cut_after(bytes).then_stall(),
            Some(Fault::Status(status)) => Response::new(status, "", ""),
            Some(Fault::Refuse(status, header)) => Response::new(status, header, ""),
            Some(Fault::IgnoreRange | Fault::FlipByte) | None => response,
        }
    }
}
