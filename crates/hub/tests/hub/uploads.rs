//! What arrives, what is not sent twice, and what survives a bad connection.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use hub::{Commit, HubError, HubOptions, Progress, Repository, Token, Visibility};
use test_support::writable_hub::{CHUNK, Fault, READ_TOKEN, TOKEN, WritableHub};

use crate::{WEIGHTS, assert_fails, weights};

const NAME: &str = "me/tiny";

fn options(hub: &WritableHub) -> HubOptions {
    let mut options = HubOptions::new("no cache is used");
    (options.endpoint, options.token, options.retries) = (hub.endpoint.clone(), Token::new(TOKEN).ok(), 1);
    options
}

fn create(name: &str, options: &HubOptions) -> hub::Result<Repository> {
    let mut repository = Repository::check(name, options, |_| {})?;
    repository.create(Visibility::Private, |_| {}).map(|()| repository)
}

fn start() -> (WritableHub, Repository) {
    let hub = WritableHub::start();
    let repository = create(NAME, &options(&hub)).unwrap();
    (hub, repository)
}

/// Four parts of weights, and a small file.
fn model() -> Commit {
    Commit::new("Add").with_bytes(WEIGHTS, weights()).with_bytes("config.json", "{}")
}

#[test]
fn files_of_every_size_arrive_in_one_commit() {
    let ((hub, repository), folder) = (start(), tempfile::tempdir().unwrap());
    let (mut commit, mut expected) = (Commit::new("Two\n\"lines\""), BTreeMap::new());
    for size in [0, 1, 511, 513, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 11 * CHUNK + 7] {
        for name in [format!("é \"{size}\".safetensors"), format!("folder/{size}.txt")] {
            let bytes: Vec<u8> =
                (0..size).map(|at| (at * 7919 + size + name.len()) % 251).map(|it| it as u8).collect();
            let path = folder.path().join(expected.len().to_string());
            fs::write(&path, &bytes).unwrap();
            commit = commit.with_file(&name, path);
            expected.insert(name, bytes);
        }
    }
    let id = repository.upload(&commit, |_| {}).unwrap();
    assert!(hub.files(NAME) == expected);
    assert_eq!(id, Some(hub.state().repos[NAME].head()));
    assert_eq!(hub.state().repos[NAME].messages, ["Two\n\"lines\""]);
    assert_eq!(hub.count("POST /verify"), 8);
    for seen in &hub.state().seen {
        assert_eq!(
            seen.token.as_deref(),
            (!seen.line.contains("/storage/")).then_some(TOKEN),
            "{}",
            seen.line
        );
    }
}

#[test]
fn only_what_has_changed_is_sent() {
    let (hub, repository) = start();
    let mut reports = Vec::new();
    let record = |progress: Progress<'_>| {
        if let Progress::Uploading { file: WEIGHTS, done, total } = progress {
            reports.push((done, total));
        }
    };
    repository.upload(&model(), record).unwrap();
    assert_eq!((reports[0], reports[reports.len() - 1]), ((0, 80_000), (80_000, 80_000)));

    assert_eq!(
        repository.upload(&model().with_deletion("absent").with_deletion(WEIGHTS), |_| {}).unwrap(),
        None
    );
    let renamed = Commit::new("Rename").with_bytes("new.safetensors", weights()).with_deletion(WEIGHTS);
    repository.upload(&renamed, |_| {}).unwrap().unwrap();
    assert_eq!(repository.files(|_| {}).unwrap(), ["config.json", "new.safetensors"]);
    assert_eq!(repository.read("config.json", |_| {}).unwrap(), b"{}");
    assert_eq!((hub.count("PUT "), hub.count("/commit/")), (4, 2));
}

#[test]
fn every_request_is_tried_again() {
    let hub = WritableHub::start();
    let routes = ["whoami", "/create", "/preupload", "/batch", "PUT ", "POST /storage", "/verify", "/commit"];
    hub.state()
        .faults
        .extend(routes.into_iter().zip([429, 500, 502, 503].map(Fault::Status).into_iter().cycle()));
    let mut retries = 0;
    let count =
        |progress: Progress<'_>| retries += usize::from(matches!(progress, Progress::Retrying { .. }));
    create(NAME, &options(&hub)).unwrap().upload(&model(), count).unwrap();
    assert_eq!(hub.files(NAME)[WEIGHTS], weights());
    assert_eq!((retries, hub.count("PUT ")), (6, 5), "only the part that failed is sent again");
}

#[test]
fn lost_replies_stalls_and_expired_addresses_make_one_commit() {
    let hub = WritableHub::start();
    let mut options = options(&hub);
    (options.upload_timeout, options.retries) = (Duration::from_secs(1), 4);
    let faults =
        [("/create", Fault::LoseReply), ("PUT ", Fault::Stall), ("POST /storage", Fault::Status(403))];
    hub.state().faults.extend(faults.into_iter().chain([("/commit", Fault::LoseReply)]));
    let id = create(NAME, &options).unwrap().upload(&model(), |_| {}).unwrap();
    assert_eq!(hub.files(NAME)[WEIGHTS], weights());
    assert_eq!(id, Some(hub.state().repos[NAME].head()));
    assert_eq!((hub.count("/batch"), hub.count("/commit")), (2, 1));
}

#[test]
fn a_failed_upload_commits_nothing_and_is_not_sent_again() {
    let (hub, repository) = start();
    hub.state().faults.extend([("/commit", Fault::Status(503)); 2]);
    assert_fails!(repository.upload(&model(), |_| {}), HubError::UploadInterrupted { .. });
    hub.state().faults.push(("/commit", Fault::Status(400)));
    assert_fails!(
        repository.upload(&model(), |_| {}),
        HubError::UploadRefused { reason, .. } if reason == "no luck for [token] (status 400)"
    );
    assert!(hub.files(NAME).is_empty());
    repository.upload(&model(), |_| {}).unwrap();
    assert_eq!((hub.files(NAME).len(), hub.count("PUT ")), (2, 4));
}

#[test]
fn the_name_and_the_token_are_checked() {
    let hub = WritableHub::start();
    let with = |token: &str| {
        let mut options = options(&hub);
        options.token = Token::new(token).ok();
        options
    };
    assert_fails!(create("a/b/c", &with(TOKEN)), HubError::InvalidName { .. });
    assert_fails!(create(NAME, &with("")), HubError::NoToken);
    assert_fails!(create(NAME, &with(TOKEN).with_local_files_only(true)), HubError::Offline);
    assert_eq!(hub.count(""), 0);
    assert_fails!(create(NAME, &with("made-up-stale-token")), HubError::TokenRejected);
    assert_fails!(create(NAME, &with(READ_TOKEN)), HubError::NotWritable { .. });
    assert_fails!(create("other/new", &with(TOKEN)), HubError::NotWritable { .. });
    hub.put("other/old", "a", "a");
    assert_fails!(Repository::check("other/old", &with(TOKEN), |_| {}), HubError::NotWritable { .. });

    assert_eq!(Repository::check("tiny", &with(TOKEN), |_| {}).unwrap().name(), NAME);
    assert_eq!(hub.state().repos.len(), 1);
    hub.put("team/old", "a", "a");
    assert_eq!(create("team/old", &with(TOKEN)).unwrap().visibility(), Some(Visibility::Public));
    assert_eq!(create("team/new", &with(TOKEN)).unwrap().visibility(), Some(Visibility::Private));
}

#[test]
fn unfit_files_are_refused_by_name() {
    let ((hub, repository), folder) = (start(), tempfile::tempdir().unwrap());
    hub.put(NAME, ".gitignore", "ignored");
    let commits = ["../a", "/a", ".git/config", "ignored"].map(|name| (name, model().with_bytes(name, "a")));
    let files = [("absent", folder.path().join("absent")), ("folder", folder.path().into())];
    let many = (0..999).fold(model(), |commit, number| commit.with_bytes(number.to_string(), ""));
    let files = files.map(|(name, path)| (name, model().with_file(name, path)));
    for (name, commit) in commits.into_iter().chain(files).chain([("1001 files", many)]) {
        assert_fails!(repository.upload(&commit, |_| {}), HubError::UnfitFile { file, .. } if file.contains(name));
    }
    assert_eq!(hub.count("PUT ") + hub.count("/commit"), 0);
}

#[test]
fn a_file_that_changes_on_the_way_is_not_committed() {
    for new_size in [10, 90_000] {
        let ((hub, repository), folder) = (start(), tempfile::tempdir().unwrap());
        let path = folder.path().join(WEIGHTS);
        fs::write(&path, weights()).unwrap();
        let resize = |progress: Progress<'_>| {
            if let Progress::Uploading { done: 0, .. } = progress {
                fs::File::options().write(true).open(&path).unwrap().set_len(new_size).unwrap();
            }
        };
        let result = repository.upload(&Commit::new("Add").with_file(WEIGHTS, &path), resize);
        assert_fails!(result, HubError::UnfitFile { reason, .. } if reason.contains("changed"));
        assert!(hub.files(NAME).is_empty());
    }
}
