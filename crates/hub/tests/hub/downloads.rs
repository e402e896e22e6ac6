//! What is fetched, where it lands, and what survives a bad connection.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use hub::{HubError, Needs, Progress, Token};
use test_support::writable_hub::sha256;

use crate::server::{Fault, Hub, NAME};
use crate::{WEIGHTS, assert_fails, fetch, model_hub, names_in, repo_folder, weights};

#[test]
fn only_what_is_needed_is_fetched_and_only_once() {
    let hub = model_hub();
    let folder = hub::model(NAME, Needs::Tokenizer, &hub.options, |_| {}).unwrap();
    assert_eq!(names_in(&folder), ["chat_template.jinja", "config.json", "tokenizer.json"]);

    let mut reports = Vec::new();
    let record = |progress: Progress<'_>| match progress {
        Progress::Downloading { file: WEIGHTS, done, total } => reports.push((done, total)),
        other => panic!("unexpected {other}"),
    };
    assert_eq!(hub::model(NAME, Needs::Weights, &hub.options, record).unwrap(), folder);
    assert_eq!((reports[0], reports[reports.len() - 1]), ((0, 80_000), (80_000, 80_000)));
    assert_eq!(names_in(&folder), ["chat_template.jinja", "config.json", WEIGHTS, "tokenizer.json"]);
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());

    hub.state().requests.clear();
    fetch(&hub.options).unwrap();
    assert_eq!(hub.state().requests.len(), 1, "only the revision is looked up");
}

#[test]
fn the_cache_has_the_standard_layout() {
    let hub = model_hub();
    let folder = fetch(&hub.options).unwrap();
    let (root, commit) = (repo_folder(&hub), hub.state().commit());
    assert_eq!(folder, root.join("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), commit);
    assert_eq!(fs::read(root.join("blobs").join(sha256(&weights()))).unwrap(), weights());
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(folder.join(WEIGHTS)).unwrap(),
        std::path::Path::new("../../blobs").join(sha256(&weights()))
    );
}

#[test]
fn pytorchs_own_weights_are_fetched_only_if_there_are_no_others() {
    let files: [(&str, &[u8]); 4] =
        [("config.json", b"{}"), ("tokenizer.json", b"{}"), ("pytorch_model.bin", b"old"), (WEIGHTS, b"new")];
    for (count, is_fetched) in [(3, true), (4, false)] {
        let hub = Hub::with_files(&files[..count]);
        assert_eq!(fetch(&hub.options).unwrap().join("pytorch_model.bin").exists(), is_fetched);
    }
}

#[test]
fn shards_are_those_that_the_index_names() {
    let index = br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}"#;
    let hub = Hub::with_files(&[
        ("1.safetensors", b"one"),
        ("2.safetensors", b"two"),
        ("config.json", b"{}"),
        ("consolidated.safetensors", b"onetwo"),
        ("model.safetensors.index.json", index),
        ("tokenizer.json", b"{}"),
    ]);
    let folder = fetch(&hub.options).unwrap();
    assert_eq!(fs::read(folder.join("1.safetensors")).unwrap(), b"one");
    assert_eq!(fs::read(folder.join("2.safetensors")).unwrap(), b"two");
    assert_eq!(hub.transfers().len(), 2);

    hub.state().files.remove("2.safetensors");
    assert_fails!(fetch(&hub.options), HubError::MissingFile { file, .. } if file == "2.safetensors");
}

#[test]
fn a_new_commit_reuses_unchanged_files() {
    let hub = model_hub();
    let old = fetch(&hub.options).unwrap();
    hub.state().files.insert("config.json".into(), b"new".into());
    let new = fetch(&hub.options).unwrap();
    assert_eq!(fs::read(new.join("config.json")).unwrap(), b"new");
    assert_ne!(fs::read(old.join("config.json")).unwrap(), b"new");
    assert_eq!(hub.transfers(), [0]);
}

#[test]
fn a_cut_download_resumes_in_the_next_run() {
    let hub = model_hub();
    hub.state().faults.push_back(Fault::CutAfter(30_000));
    assert_fails!(fetch(&hub.options), HubError::Unreachable { .. });
    assert!(!repo_folder(&hub).join("blobs").join(sha256(&weights())).exists());

    assert_eq!(fs::read(fetch(&hub.options).unwrap().join(WEIGHTS)).unwrap(), weights());
    assert_eq!(hub.transfers(), [0, 30_000]);
}

#[test]
fn retries_go_on_while_they_make_progress() {
    let mut hub = model_hub();
    hub.options.retries = 1;
    hub.options.download_timeout = Duration::from_secs(1);
    hub.state().faults.extend([Fault::CutAfter(100), Fault::StallAfter(200), Fault::IgnoreRange]);
    assert_eq!(fs::read(fetch(&hub.options).unwrap().join(WEIGHTS)).unwrap(), weights());
    assert_eq!(hub.transfers(), [0, 100, 300]);
}

#[test]
fn retries_end_when_they_make_none() {
    let mut hub = model_hub();
    hub.options.retries = 1;
    hub.state().faults.extend([Fault::Status(503), Fault::Status(429)]);
    assert_fails!(fetch(&hub.options), HubError::RateLimited { retry_after: None, .. });
    assert_eq!(hub.transfers(), [0, 0]);
}

#[test]
fn damaged_bytes_never_enter_the_cache() {
    let hub = model_hub();
    hub.state().faults.push_back(Fault::FlipByte);
    assert_fails!(fetch(&hub.options), HubError::Corrupt { file, .. } if file == WEIGHTS);
    let blobs = names_in(&repo_folder(&hub).join("blobs"));
    assert!(blobs.iter().all(|blob| !blob.starts_with(&sha256(&weights()))), "{blobs:?}");
}

#[test]
fn damaged_leftovers_are_replaced() {
    let hub = model_hub();
    let path = fetch(&hub.options).unwrap().join(WEIGHTS);
    let blob = repo_folder(&hub).join("blobs").join(sha256(&weights()));
    for (leftover, transfers) in [(10, [10, 0].as_slice()), (80_000, &[0]), (90_000, &[0])] {
        hub.state().requests.clear();
        fs::write(&blob, b"cut short").unwrap();
        fs::write(blob.with_extension("incomplete"), vec![7; leftover]).unwrap();
        fetch(&hub.options).unwrap();
        assert_eq!(fs::read(&path).unwrap(), weights());
        assert_eq!(hub.transfers(), transfers);
    }
}

#[test]
fn simultaneous_callers_share_one_download() {
    let hub = model_hub();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                assert_eq!(fs::read(fetch(&hub.options).unwrap().join(WEIGHTS)).unwrap(), weights())
            });
        }
    });
    assert_eq!(hub.transfers(), [0]);
}

#[test]
fn the_standard_lock_is_waited_for() {
    let hub = model_hub();
    let locks = hub.options.cache_dir.join(".locks/models--owner--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", sha256(&weights())))).unwrap();
    lock.lock().unwrap();

    let mut held = Some(lock);
    let release = |progress: Progress<'_>| {
        if let Progress::Waiting { file: WEIGHTS } = progress {
            assert!(hub.transfers().is_empty());
            held = None;
        }
    };
    hub::model(NAME, Needs::Weights, &hub.options, release).unwrap();
    assert!(held.is_none());
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let mut hub = model_hub();
    hub.options.token = Some(Token::new("made-up-token").unwrap());
    fetch(&hub.options).unwrap();
    assert_eq!(hub.transfers(), [0]);
    for request in &hub.state().requests {
        let expected = (!request.to_storage).then_some("Bearer made-up-token");
        assert_eq!(request.authorization.as_deref(), expected, "{request:?}");
    }
}

#[test]
fn a_dataset_s_card_decides_its_files() {
    let card = b"---\nconfigs:\n- config_name: default\n  data_files: kept.csv\n---\n";
    let hub = Hub::with_files(&[("README.md", card), ("kept.csv", b"kept"), ("train.csv", b"old")]);
    let read = |files: Vec<_>| files.iter().map(|file| fs::read_to_string(file).unwrap()).collect::<Vec<_>>();
    assert_eq!(read(hub::dataset(NAME, None, "train", &hub.options, |_| {}).unwrap()), ["kept"]);
    assert_eq!(read(hub::dataset_files(NAME, &["t*.csv".into()], &hub.options, |_| {}).unwrap()), ["old"]);
}

#[test]
fn a_dataset_gives_the_files_of_one_split() {
    let hub = Hub::with_files(&[
        ("README.md", b"# tiny"),
        ("first set/test-00000-of-00001.parquet", b"test"),
        ("first set/train-00000-of-00002.parquet", b"one"),
        ("first set/train-00001-of-00002.parquet", b"two"),
        ("second/train.jsonl", b"other"),
    ]);
    let files = hub::dataset(NAME, Some("first set"), "train", &hub.options, |_| {}).unwrap();
    assert_eq!(
        files.iter().map(|file| fs::read_to_string(file).unwrap()).collect::<Vec<_>>(),
        ["one", "two"]
    );
    assert!(files[0].starts_with(hub.options.cache_dir.join("datasets--owner--tiny")));
    assert_eq!(hub.transfers().len(), 2);
    assert!(hub.state().requests.iter().any(|request| request.path.starts_with("/api/datasets/owner/tiny/")));
    assert!(
        hub.state().requests.iter().any(|request| request.path.starts_with("/datasets/owner/tiny/resolve/"))
    );

    let offline = hub.options.clone().with_local_files_only(true);
    let cached = |split| hub::dataset(NAME, Some("first set"), split, &offline, |_| {});
    assert_eq!(cached("train").unwrap(), files);
    assert_fails!(cached("test"), HubError::NotCached { .. });
    assert_fails!(cached("validation"), HubError::NoSuchSplit { .. });

    // Even with no listing, half a split is not mistaken for the whole.
    fs::remove_dir_all(hub.options.cache_dir.join("datasets--owner--tiny/trees")).unwrap();
    assert_eq!(cached("train").unwrap(), files);
    fs::remove_file(&files[1]).unwrap();
    assert_fails!(cached("train"), HubError::NotCached { .. });
}

#[test]
fn a_download_waits_as_long_as_it_is_asked_to() {
    for (status, header) in [(429, "ratelimit: \"resolvers\";r=0;t=2"), (503, "retry-after: 2")] {
        let (mut hub, start) = (model_hub(), std::time::Instant::now());
        hub.options.retries = 1;
        hub.state().faults.push_back(Fault::Refuse(status, header));
        assert_eq!(fs::read(fetch(&hub.options).unwrap().join(WEIGHTS)).unwrap(), weights());
        assert!(start.elapsed() >= Duration::from_secs(2), "{header}");
    }
    let mut hub = model_hub();
    hub.options.retries = 4;
    hub.state().refusal = Some(("revision", 429, "retry-after: 86400"));
    let message = fetch(&hub.options).unwrap_err().to_string();
    assert!(message.contains("a pause of 86400 s") && !message.contains("connection"), "{message}");
}

#[test]
fn named_templates_come_with_the_tokenizer() {
    let (hub, name) = (model_hub(), "additional_chat_templates/tool_use.jinja");
    hub.state().files.insert(name.into(), b"{{ tools }}".into());
    let folder = hub::model(NAME, Needs::Tokenizer, &hub.options, |_| {}).unwrap();
    assert_eq!(fs::read(folder.join(name)).unwrap(), b"{{ tools }}");
}

#[test]
fn an_expired_token_is_named() {
    let mut hub = model_hub();
    hub.options.token = Some(Token::new("made-up-token").unwrap());
    for header in [
        "x-error-message: OAuth token has expired: \"exp\" claim timestamp check failed",
        "x-error-code: RepoNotFound\r\nx-error-message: User Access Token \"laptop\" is expired",
    ] {
        hub.state().refusal = Some(("revision", 401, header));
        assert_fails!(fetch(&hub.options), HubError::TokenExpired);
    }
}

#[test]
fn a_file_that_only_xet_serves_is_named() {
    let hub = model_hub();
    hub.state().listed_size = Some(50_000_000_001);
    hub.state().faults.push_back(Fault::Status(400));
    assert_fails!(fetch(&hub.options), HubError::OnlyOnXet { file, .. } if file == WEIGHTS);
}
