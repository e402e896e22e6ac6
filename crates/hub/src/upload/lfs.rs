//! One large file into the Hub's storage, by Git LFS: whole, or in parts that go side by side.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use serde::Deserialize;
use serde_json::{Value, json};
use ureq::SendBody;

use super::contents::{ProgressReader, UploadFile, unfit};
use super::requests::retry;
use crate::client::{Client, Response, header, with_timeout};
use crate::error::{HubError, Result};
use crate::options::PUBLIC_HUB;
use crate::progress::{OnProgress, Progress, REPORT_INTERVAL};

const LFS_JSON: &str = "application/vnd.git-lfs+json";
/// One connection seldom fills a long, fast link.
const CONNECTIONS: usize = 4;

#[derive(Deserialize)]
struct Batch {
    objects: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    oid: String,
    /// None if storage has the file.
    actions: Option<Actions>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    /// For an upload in parts: `chunk_size`, and each part's address under its number.
    header: Option<BTreeMap<String, Value>>,
}

#[derive(Debug, PartialEq)]
struct Part {
    url: String,
    offset: u64,
    length: u64,
}

/// Returns once storage has the file whose SHA-256 is `oid`.
pub(super) fn send(client: &Client, file: &UploadFile, oid: &str, on_progress: OnProgress) -> Result<()> {
    let transfer = Transfer { client, file, oid };
    match transfer.run(on_progress) {
        // Storage's addresses are signed for a time, which a slow link can outlast.
        Err(reason @ HubError::UploadRefused { .. }) if client.options.retries > 0 => {
            on_progress(Progress::Retrying { reason: &reason });
            transfer.run(on_progress)
        }
        result => result,
    }
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    file: &'a UploadFile<'a>,
    oid: &'a str,
}

impl Transfer<'_> {
    fn run(&self, on_progress: OnProgress) -> Result<()> {
        let object = json!({ "oid": self.oid, "size": self.file.size });
        let Some(Actions { upload: Some(upload), verify }) = self.negotiate(&object, on_progress)? else {
            return Ok(());
        };
        let href = via_endpoint(self.client.endpoint, &upload.href);
        if let Some(header) = upload.header.filter(|header| header.contains_key("chunk_size")) {
            let parts = parts(&header, self.file.size)
                .ok_or_else(|| self.client.repo.bad_reply("its parts do not add up to the file"))?;
            let mut receipts = Vec::new();
            for (number, etag) in (1..).zip(self.put_all(&parts, on_progress)?) {
                let etag = etag.ok_or_else(|| self.client.repo.bad_reply("a part got no ETag"))?;
                receipts.push(json!({ "partNumber": number, "etag": etag }));
            }
            self.post(&href, LFS_JSON, &json!({ "oid": self.oid, "parts": receipts }), on_progress)?;
        } else {
            self.put_all(&[Part { url: href, offset: 0, length: self.file.size }], on_progress)?;
        }
        if let Some(verify) = verify {
            self.post(&via_endpoint(self.client.endpoint, &verify.href), super::JSON, &object, on_progress)?;
        }
        Ok(())
    }

    /// Asked for one file at a time, so that its addresses are fresh.
    fn negotiate(&self, object: &Value, on_progress: OnProgress) -> Result<Option<Actions>> {
        let Client { endpoint, repo, .. } = self.client;
        let request = json!({
            "operation": "upload",
            "transfers": ["basic", "multipart"],
            "objects": [object],
            "hash_algo": "sha256",
            "ref": { "name": "main" },
        });
        let url = format!("{endpoint}/{}.git/info/lfs/objects/batch", repo.name);
        let batch: Batch = retry(self.client.retries(), on_progress, || {
            self.client.json(self.client.error_for_status(self.client.post(
                &url,
                LFS_JSON,
                &request.to_string(),
            )?)?)
        })?;
        match batch.objects.into_iter().find(|object| object.oid == self.oid) {
            Some(Object { error: Some(error), .. }) => Err(unfit(
                self.file.name,
                self.client.sanitized(error["message"].as_str().unwrap_or("refused")),
            )),
            Some(object) => Ok(object.actions),
            None => Err(repo.bad_reply(format!("it does not say where to send {}", self.file.name))),
        }
    }

    fn post(&self, url: &str, content_type: &str, body: &Value, on_progress: OnProgress) -> Result<()> {
        retry(self.client.retries(), on_progress, || {
            self.error_for_status(self.client.post(url, content_type, &body.to_string())?).map(drop)
        })
    }

    /// Sends the parts, each with its own retries, and returns their ETags in order.
    fn put_all(&self, parts: &[Part], on_progress: OnProgress) -> Result<Vec<Option<String>>> {
        let (next, sent) = (&AtomicUsize::new(0), &AtomicU64::new(0));
        let (file, total) = (self.file.name, self.file.size);
        on_progress(Progress::Uploading { file, done: 0, total });
        let (report, setbacks) = mpsc::channel();
        let work = move || {
            let mut etags = Vec::new();
            let mut forward = |progress: Progress<'_>| {
                if let Progress::Retrying { reason: HubError::UploadInterrupted { reason, .. } } = progress {
                    report.send(reason.clone()).ok();
                }
            };
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(part) = parts.get(index) else { return Ok(etags) };
                let etag = retry(self.client.retries(), &mut forward, || self.put(part, sent));
                // After a failure, no worker starts another part.
                etags.push((index, etag.inspect_err(|_| next.store(parts.len(), Relaxed))?));
            }
        };
        let etags = thread::scope(|scope| {
            let workers = std::iter::repeat_n(work, CONNECTIONS.min(parts.len()));
            let workers: Vec<_> = workers.map(|work| scope.spawn(work)).collect();
            // Only this thread may call `on_progress`.
            loop {
                match setbacks.recv_timeout(REPORT_INTERVAL) {
                    Ok(reason) => {
                        on_progress(Progress::Retrying { reason: &self.client.interruption(reason, None) })
                    }
                    Err(RecvTimeoutError::Timeout) => {
                        on_progress(Progress::Uploading { file, done: sent.load(Relaxed), total })
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            let results = workers.into_iter().map(|worker| worker.join().expect("no worker panics"));
            results.collect::<Result<Vec<_>>>()
        })?;
        on_progress(Progress::Uploading { file, done: total, total });
        Ok(BTreeMap::from_iter(etags.into_iter().flatten()).into_values().collect())
    }

    /// The address is signed, so the token does not go along.
    fn put(&self, part: &Part, sent: &AtomicU64) -> Result<Option<String>> {
        let (client, mut own) = (self.client, 0);
        client.authorization_for(&part.url)?;
        let mut body = ProgressReader::new(self.file.open(part.offset, part.length)?, part.length, |count| {
            own += count;
            sent.fetch_add(count, Relaxed);
        });
        let request = client.agent.put(&part.url).header("content-length", part.length);
        let response =
            with_timeout(client.options.upload_timeout, request).send(SendBody::from_reader(&mut body));
        let response = response.map_err(|error| match body.fault {
            Some(cause) => unfit(self.file.name, cause),
            None => client.transport_error(error),
        });
        let response = response.and_then(|response| self.error_for_status(response)).inspect_err(|_| {
            sent.fetch_sub(own, Relaxed);
        })?;
        Ok(header(&response, "etag").filter(|etag| !etag.is_empty()).map(str::to_owned))
    }

    /// The batch request has proved the token, so a refusal here is about the transfer.
    fn error_for_status(&self, response: Response) -> Result<Response> {
        if !matches!(response.status().as_u16(), 401 | 403 | 404) {
            return self.client.error_for_status(response);
        }
        let reason =
            format!("its storage did not take {}: {}", self.file.name, self.client.error_message(response));
        Err(HubError::UploadRefused { repo: self.client.repo.name.to_owned(), reason })
    }
}

/// None unless `header` has one address for each chunk of `size` bytes.
fn parts(header: &BTreeMap<String, Value>, size: u64) -> Option<Vec<Part>> {
    let chunk = &header["chunk_size"];
    let chunk = chunk.as_u64().or_else(|| chunk.as_str()?.parse().ok()).filter(|chunk| *chunk > 0)?;
    let urls: BTreeMap<u64, &str> =
        header.iter().filter_map(|(key, url)| Some((key.parse().ok()?, url.as_str()?))).collect();
    let part = |(index, url): (u64, &str)| Part {
        url: url.to_owned(),
        offset: index * chunk,
        length: chunk.min(size - index * chunk),
    };
    (urls.len() as u64 == size.div_ceil(chunk)).then(|| (0..).zip(urls.into_values()).map(part).collect())
}

/// A proxy passes on the Hub's own addresses, which must then lead through the proxy too.
fn via_endpoint(endpoint: &str, url: &str) -> String {
    match url.strip_prefix(PUBLIC_HUB) {
        Some(path) if path.starts_with('/') => format!("{endpoint}{path}"),
        _ => url.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_the_file_in_the_order_of_their_numbers() {
        for size in 1..40_u64 {
            let addresses =
                (1..=size.div_ceil(3)).map(|number| (number.to_string(), json!(number.to_string())));
            let mut header: BTreeMap<_, _> = addresses.chain([("chunk_size".into(), json!("3"))]).collect();
            let mut end = 0;
            for (number, part) in (1_u64..).zip(parts(&header, size).unwrap()) {
                assert_eq!((part.url, part.offset), (number.to_string(), end));
                end += part.length;
            }
            assert_eq!(end, size);
            assert_eq!(parts(&header, size + 3), None);
            header.insert("chunk_size".into(), json!(0));
            assert_eq!(parts(&header, size), None);
        }
    }

    #[test]
    fn only_the_hubs_own_addresses_are_led_through_a_proxy() {
        assert_eq!(
            via_endpoint("https://proxy.test", &format!("{PUBLIC_HUB}/a?b")),
            "https://proxy.test/a?b"
        );
        let other = format!("{PUBLIC_HUB}.test/a");
        assert_eq!(via_endpoint("https://proxy.test", &other), other);
    }
}
