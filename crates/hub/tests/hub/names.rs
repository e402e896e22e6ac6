//! Folders, names, revisions and refusals.

use std::fs;

use hub::{HubError, Needs};

use crate::server::NAME;
use crate::{WEIGHTS, assert_fails, fetch, model_hub, repo_folder};

#[test]
fn local_paths_never_reach_the_hub() {
    let hub = model_hub();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.json");
    fs::write(&file, "{}").unwrap();
    let open = |path| hub::model(path, Needs::Weights, &hub.options, |_| {});

    assert_eq!(open(folder.path().to_owned()).unwrap(), folder.path());
    assert_fails!(open(file), HubError::NotAFolder { .. });
    for typo in [folder.path().join("typo"), "./typo".into(), "runs/first/typo".into(), "".into()] {
        assert_fails!(open(typo), HubError::NoSuchFolder { .. });
    }
    let revised = hub.options.clone().with_revision("v2");
    assert_fails!(
        hub::model(folder.path(), Needs::Weights, &revised, |_| {}),
        HubError::RevisionOfFolder { .. }
    );
    assert_fails!(hub::dataset("../up", None, "train", &hub.options, |_| {}), HubError::InvalidName { .. });
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_revision_may_have_slashes_but_must_exist() {
    let hub = model_hub();
    let at = |revision| fetch(&hub.options.clone().with_revision(revision));
    at("refs/pr/1").unwrap();
    assert_eq!(fs::read_to_string(repo_folder(&hub).join("refs/refs/pr/1")).unwrap(), hub.state().commit());
    assert_fails!(at("v9"), HubError::RevisionNotFound { revision, .. } if revision == "v9");
    assert_fails!(at("../main"), HubError::InvalidSetting { .. });
}

#[test]
fn refusals_are_told_apart() {
    let hub = model_hub();
    let refused = |refusal| {
        hub.state().refusal = Some(refusal);
        fetch(&hub.options)
    };
    assert_fails!(hub::model("owner/typo", Needs::Weights, &hub.options, |_| {}), HubError::NotFound { .. });
    let gated = refused(("/resolve/", 401, "x-error-code: GatedRepo"));
    assert_fails!(gated, HubError::Gated { page, .. } if page.ends_with(NAME));
    assert_fails!(
        refused(("/", 401, "x-error-message: Invalid credentials in Authorization header")),
        HubError::TokenRejected
    );
    assert_fails!(refused(("/", 403, "")), HubError::Refused { status: 403, .. });
    assert_fails!(refused(("/", 200, "")), HubError::BadReply { reason, .. } if reason.contains("JSON"));
    let looping = refused(("/", 302, "location: /again"));
    assert_fails!(looping, HubError::BadReply { reason, .. } if reason.contains("redirects"));
}

#[test]
fn a_model_without_safetensors_says_so() {
    let hub = model_hub();
    hub.state().files.remove(WEIGHTS);
    assert_fails!(fetch(&hub.options), HubError::MissingFile { file, .. } if file == WEIGHTS);
}

#[test]
fn a_bad_endpoint_is_named() {
    let mut hub = model_hub();
    hub.options.endpoint = "no scheme".into();
    assert_fails!(fetch(&hub.options), HubError::InvalidSetting { setting, .. } if setting == "HF_ENDPOINT");
}

#[test]
fn names_from_the_hub_cannot_leave_the_cache() {
    let hub = model_hub();
    hub.state().listed_hash = Some("../../../outside");
    assert_fails!(fetch(&hub.options), HubError::BadReply { .. });
    hub.state().listed_hash = Some("********");
    assert_fails!(fetch(&hub.options), HubError::Gated { .. });
    hub.state().listed_hash = None;

    let shard = "../../../../outside.safetensors";
    let index = serde_json::json!({ "weight_map": { "a": shard } }).to_string();
    hub.state().files.remove(WEIGHTS);
    hub.state().files.extend([(shard.into(), b"a".into()), (format!("{WEIGHTS}.index.json"), index.into())]);
    assert_fails!(fetch(&hub.options), HubError::UnsafeFileName { file, .. } if file == shard);
    assert!(hub.transfers().is_empty());
}
