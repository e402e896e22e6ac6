//! The Hub's HTTP interface: requests, redirects, and what its statuses mean.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use http_client::{MAX_TIMEOUT, agent_config, is_transient, retry_after, tls_error};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{StatusCode, Uri};
use ureq::{Agent, RequestBuilder};

use crate::error::{HubError, Result};
use crate::listing::{Entry, Listing, MAX_FILES, MAX_JSON_BYTES};
use crate::options::{HubOptions, Token, invalid};
use crate::repo::{Kind, Repo, is_hex};

pub(crate) type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 10;
/// The Hub sends 1,000 entries a page, folders included.
const MAX_PAGES: usize = 1_000;

pub(crate) struct Client<'a> {
    pub repo: &'a Repo<'a>,
    pub options: &'a HubOptions,
    pub endpoint: &'a str,
    origin: Origin,
    pub agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(repo: &'a Repo<'a>, options: &'a HubOptions) -> Result<Self> {
        let endpoint = options.endpoint.trim_end_matches('/');
        let origin = Origin::of(endpoint)
            .ok_or_else(|| invalid("HF_ENDPOINT", "an address such as https://huggingface.co"))?;
        // `get` follows redirects itself, to decide at each hop whether the token goes along.
        Ok(Self { repo, options, endpoint, origin, agent: agent_config().build().new_agent() })
    }

    /// The commit that the revision names now.
    pub fn commit(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        if let Some(commit) = self.repo.pinned_commit() {
            return Ok(commit.to_owned());
        }
        let (Info { sha }, _) =
            self.get_json(&self.api(&format!("revision/{}", escape(self.repo.revision))))?;
        if is_hex(&sha, 40) { Ok(sha) } else { Err(self.repo.bad_reply("it names no commit")) }
    }

    pub fn listing(&self, commit: &str) -> Result<Listing> {
        let mut files = BTreeMap::new();
        let mut url = self.api(&format!("tree/{commit}?recursive=true&expand=false"));
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<TreeItem>, _) = self.get_json(&url)?;
            files.extend(page.into_iter().filter_map(TreeItem::into_file));
            match next {
                _ if files.len() > MAX_FILES => break,
                Some(next) => url = next,
                None => return self.checked(Listing::new(files)),
            }
        }
        Err(self.repo.bad_reply(format!("it lists more than {MAX_FILES} files or {MAX_PAGES} pages")))
    }

    fn checked(&self, listing: Listing) -> Result<Listing> {
        if listing.is_valid() {
            Ok(listing)
        } else if listing.files.values().any(|entry| entry.hash().starts_with('*')) {
            // A gated repository can list its files with their hashes starred out.
            Err(self.gated())
        } else {
            Err(self.repo.bad_reply("a file's hash is malformed"))
        }
    }

    /// Asks for a file from byte `offset` on. Returns where the server starts, which may be 0, and the bytes.
    pub fn open(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let path: Vec<_> = file.split('/').map(escape).collect();
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.page(), path.join("/"));
        let response = self.get(&url, offset, self.options.download_timeout)?;
        let start = match response.status() {
            StatusCode::PARTIAL_CONTENT => {
                let range = header(&response, "content-range").unwrap_or_default();
                if !range.starts_with(&format!("bytes {offset}-")) {
                    return Err(self.repo.bad_reply(format!("it holds the wrong part of {file}")));
                }
                offset
            }
            StatusCode::OK => 0,
            _ if header(&response, "x-error-code") == Some("EntryNotFound") => {
                return Err(HubError::MissingFile { repo: self.repo.name.to_owned(), file: file.to_owned() });
            }
            _ => return Err(self.status_error(&response)),
        };
        Ok((start, response.into_body().into_reader()))
    }

    pub fn api(&self, path: &str) -> String {
        format!("{}/api/{}/{}/{path}", self.endpoint, self.repo.kind.plural(), self.repo.name)
    }

    /// The repository's path on the Hub's site.
    fn page(&self) -> String {
        match self.repo.kind {
            Kind::Model => self.repo.name.to_owned(),
            Kind::Dataset => format!("datasets/{}", self.repo.name),
        }
    }

    /// A reply's JSON, and the address of its next page.
    fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let response = self.get(url, 0, self.options.metadata_timeout)?;
        if !response.status().is_success() {
            return Err(self.status_error(&response));
        }
        let next = header(&response, "link").and_then(next_link).map(|link| resolve(url, link));
        Ok((self.json(response)?, next))
    }

    pub fn json<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        let body = response.into_body().into_with_config().limit(MAX_JSON_BYTES).read_to_vec();
        let value = serde_json::from_slice(&body.map_err(|error| self.transport_error(error))?);
        value.map_err(|error| self.repo.bad_reply(format!("not the Hub's JSON ({error})")))
    }

    /// Refuses an address that is less secure than the Hub's. Returns the header that the address may
    /// get: the token, if it is the Hub's own.
    pub fn authorization_for(&self, url: &str) -> Result<Option<String>> {
        let origin = Origin::of(url).filter(|origin| origin.secure || !self.origin.secure);
        let origin = origin.ok_or_else(|| self.repo.bad_reply("it leads to a bad or insecure address"))?;
        Ok(self.options.token.as_ref().filter(|_| origin == self.origin).map(Token::bearer))
    }

    pub fn get(&self, url: &str, offset: u64, timeout: Duration) -> Result<Response> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(bearer) = self.authorization_for(&url)? {
                request = request.header("authorization", bearer);
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response =
                with_timeout(timeout, request).call().map_err(|error| self.transport_error(error))?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => url = resolve(&url, location),
                None => return Ok(response),
            }
        }
        Err(self.repo.bad_reply("it redirects without end"))
    }

    pub fn transport_error(&self, error: ureq::Error) -> HubError {
        if let Some(error) = tls_error(&error) {
            return HubError::Tls { reason: error.to_string() };
        }
        match error {
            ureq::Error::BodyExceedsLimit(limit) => {
                self.repo.bad_reply(format!("it exceeds {} MiB", limit >> 20))
            }
            other => self.repo.unreachable(other),
        }
    }

    fn status_error(&self, response: &Response) -> HubError {
        let repo = self.repo.name.to_owned();
        let message = header(response, "x-error-message").unwrap_or_default();
        let retry_after = retry_after(response.headers());
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (429, _) => HubError::RateLimited { repo, retry_after },
            (500.., _) if retry_after.is_some() => HubError::RateLimited { repo, retry_after },
            (code, _) if is_transient(code) => self.repo.unreachable(format!("status {}", response.status())),
            (401, _) if self.options.token.is_some() && is_expiry_message(message) => HubError::TokenExpired,
            (401, _) if message.starts_with("Invalid credentials") => HubError::TokenRejected,
            (_, Some("GatedRepo")) => self.gated(),
            (_, Some("RevisionNotFound")) => {
                HubError::RevisionNotFound { repo, revision: self.repo.revision.to_owned() }
            }
            // A mirror gives no code, and the revision that the user chose is the likelier cause.
            (404, None) if self.options.revision.is_some() => {
                HubError::RevisionNotFound { repo, revision: self.repo.revision.to_owned() }
            }
            // The Hub answers 401 for a repository that does not exist, so as to hide the private ones.
            (401 | 404, _) => HubError::NotFound { repo },
            (status, _) => HubError::Refused { repo, status },
        }
    }

    fn gated(&self) -> HubError {
        HubError::Gated {
            repo: self.repo.name.to_owned(),
            page: format!("https://huggingface.co/{}", self.page()),
        }
    }
}

#[derive(Deserialize)]
struct TreeItem {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl TreeItem {
    fn into_file(self) -> Option<(String, Entry)> {
        let (lfs_sha256, lfs_size) = self.lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
        let size = lfs_size.unwrap_or(self.size);
        let entry = Entry { size, blob_id: self.oid, lfs_sha256, lfs_size, xet_hash: self.xet_hash };
        (self.r#type == "file").then_some((self.path, entry))
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (secure, default_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self {
            secure,
            host: uri.host()?.to_ascii_lowercase(),
            port: uri.port_u16().unwrap_or(default_port),
        })
    }
}

/// Gives up on a request whenever the other side is silent for `timeout`.
pub(crate) fn with_timeout<Body>(timeout: Duration, request: RequestBuilder<Body>) -> RequestBuilder<Body> {
    let timeout = Some(timeout.min(MAX_TIMEOUT));
    let config = request.config().timeout_resolve(timeout).timeout_connect(timeout);
    config.timeout_per_write(timeout).timeout_per_read(timeout).build()
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The Hub has other words for a login's OAuth token than for a user's access token.
pub(crate) fn is_expiry_message(message: &str) -> bool {
    message.contains("expired") || message.contains("\"exp\" claim")
}

/// The target of `rel="next"` in a `Link` header.
fn next_link(header: &str) -> Option<&str> {
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains("rel=\"next\"")).map(|(target, _)| target)
}

/// The address that `reference` means in a reply from `base`.
fn resolve(base: &str, reference: &str) -> String {
    if reference.split(['/', '?']).next().is_some_and(|start| start.contains(':')) {
        return reference.to_owned();
    }
    let base = base.split('?').next().unwrap_or(base);
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    match reference.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{reference}"),
        [b'/', ..] => format!("{scheme}://{}{reference}", rest.split('/').next().unwrap_or(rest)),
        [b'?', ..] => format!("{base}{reference}"),
        _ => format!("{scheme}://{}/{reference}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder)),
    }
}

/// Percent-encodes one segment of a path.
fn escape(segment: &str) -> String {
    let encode = |byte: u8| match byte {
        b'-' | b'_' | b'.' | b'~' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_against_their_reply() {
        let base = "https://hub.test/a/b?c=d/e";
        for (reference, expected) in [
            ("https://cdn.test/x", "https://cdn.test/x"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x?from=http://y", "https://hub.test/x?from=http://y"),
            ("?page=2", "https://hub.test/a/b?page=2"),
            ("x", "https://hub.test/a/x"),
        ] {
            assert_eq!(resolve(base, reference), expected);
        }
    }

    #[test]
    fn an_origin_is_its_scheme_host_and_port() {
        let hub = Origin::of("https://hub.test");
        assert!(hub.is_some());
        assert_eq!(Origin::of("https://HUB.test:443/a"), hub);
        for other in
            ["http://hub.test", "https://hub.test:444", "https://cdn.hub.test", "https://hub.test@cdn.test"]
        {
            assert_ne!(Origin::of(other), hub, "{other}");
        }
    }
}
