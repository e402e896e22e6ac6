//! `temper push` and `train --push`, against a Hub on loopback.

mod common;

use std::fs;
use std::process::Command;

use common::{Scratch, assert_near, fixtures};
use serde_json::Value;
use test_support::writable_hub::{Fault, READ_TOKEN, TOKEN, WritableHub};

const NAME: &str = "me/tiny";
const TRAIN: &str = "train --model qwen3 --dataset chats.jsonl --device cpu --max-steps 2 --output-dir @run";
const ADAPTER_FILES: [&str; 8] = [
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "generation_config.json",
    "temper.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

struct Site {
    scratch: Scratch,
    hub: WritableHub,
    token: &'static str,
}

impl Site {
    fn new() -> Self {
        Self { scratch: Scratch::new(), hub: WritableHub::start(), token: TOKEN }
    }

    fn command(&self, args: &str) -> Command {
        let mut command = self.scratch.command(args);
        command
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .env("HF_TOKEN", self.token)
            .env("NO_PROXY", "127.0.0.1");
        command.env("HF_HUB_OFFLINE", "0").env("HF_HUB_CACHE", self.scratch.path("hub"));
        command.env_remove("HF_TOKEN_PATH").env_remove("HUGGING_FACE_HUB_TOKEN");
        command
    }

    /// Standard output and standard error of a command that must exit with `code` and say `words`.
    #[track_caller]
    fn check(&self, command: &mut Command, code: i32, words: &str) -> [String; 2] {
        let output = command.output().unwrap();
        let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            output.status.code() == Some(code) && said[1].contains(words),
            "{}: {}",
            output.status,
            said[1]
        );
        assert!(!said.concat().contains(TOKEN));
        said
    }

    #[track_caller]
    fn run(&self, args: &str, code: i32, words: &str) -> [String; 2] {
        self.check(&mut self.command(args), code, words)
    }

    fn names(&self, repo: &str) -> Vec<String> {
        self.hub.files(repo).into_keys().collect()
    }

    fn text(&self, repo: &str, file: &str) -> String {
        String::from_utf8(self.hub.files(repo)[file].clone()).unwrap()
    }

    /// A copy of the tiny model, as `@model`.
    fn copy_model(&self) {
        fs::create_dir(self.scratch.path("model")).unwrap();
        for file in fs::read_dir(fixtures().join("qwen3")).unwrap().flatten().filter(|it| it.path().is_file())
        {
            fs::copy(file.path(), self.scratch.path("model").join(file.file_name())).unwrap();
        }
    }

    fn loss(&self, model: &str) -> Value {
        let [out, _] =
            self.run(&format!("eval {model} --dataset chats.jsonl --device cpu --dtype f32 --json"), 0, "");
        out.parse::<Value>().unwrap()["loss"].clone()
    }
}

#[test]
fn a_run_uploads_its_merged_model_once_and_again_when_it_grows() {
    let site = Site::new();
    let train = format!("{TRAIN} --quantization none --lr 1e-2 --push_to_hub --hub_model_id tiny");
    site.run(&train, 0, "created the private repository me/tiny");
    assert!(site.hub.state().repos[NAME].private);
    let (uploaded, trained) =
        (site.loss("--model me/tiny --quantization none"), site.loss("--adapter @run/adapter"));
    assert_near(&uploaded, &trained, 0.01);
    assert!(
        uploaded.as_f64() < site.loss("--model qwen3 --quantization none").as_f64().map(|loss| loss * 0.97)
    );
    assert!(site.names(NAME).iter().all(|name| !name.starts_with('.') && !name.starts_with("adapter")));

    site.run(&train, 0, "already has these files");
    site.run("push @run/merged-for-hub --hub-id tiny", 0, "already has these files");
    let before = site.hub.files(NAME);
    fs::write(site.scratch.path("run/merged-for-hub/LICENSE"), "Mine").unwrap();
    site.run(&format!("{train} --max-steps 3"), 1, "LICENSE: a new merged model would replace its folder");
    fs::rename(site.scratch.path("run/merged-for-hub/LICENSE"), site.scratch.path("run/LICENSE")).unwrap();
    site.run(&format!("{train} --max-steps 3"), 0, "uploaded to");
    assert!(site.hub.files(NAME)["model.safetensors"] != before["model.safetensors"]);
    assert!(site.text(NAME, "README.md").contains("- Steps: 3\n"));
    assert_eq!(site.text(NAME, "LICENSE"), "Mine");
    site.run("push @run/adapter --hub-id tiny", 0, "also holds a whole model");
    site.run("push qwen3 --hub-id tiny", 0, "keeps its model card");

    let requests = site.hub.count("");
    site.run(
        "train @run/training_config.json --output-dir @again",
        0,
        "--hub-id has no effect without --push",
    );
    assert_eq!(site.hub.count(""), requests);
}

#[test]
fn an_adapter_goes_up_with_a_card_and_no_local_path() {
    let site = Site::new();
    let mut train =
        site.command(&format!("{TRAIN} --push --hub_id tiny --push_adapter --hub_private_repo False"));
    train.args(["--eval-dataset", "chats.jsonl", "--system-prompt", "```\n<b>Be brief"]);
    site.check(&mut train, 0, "the adapter's base model is a local folder");
    assert!(!site.hub.state().repos[NAME].private);
    assert_eq!(site.names(NAME), ADAPTER_FILES);
    assert_eq!(site.hub.files(NAME)["adapter_model.safetensors"], site.scratch.adapter_bytes("run"));

    let card = site.text(NAME, "README.md");
    let report: Value =
        fs::read_to_string(site.scratch.path("run/run_metrics.json")).unwrap().parse().unwrap();
    let held_out = format!("held-out data: `loss {:.4}", report["evaluation"]["loss"].as_f64().unwrap());
    assert!(card.contains("quantization_config=BitsAndBytesConfig(load_in_4bit=True"), "{card}");
    assert!(card.contains(r#"chat([{"role": "system", "content": "```\n<b>Be brief"}, {"role": "user""#));
    for words in
        ["---\nlibrary_name: peft\n", "- lora-r: `16`", "````text\n```\n<b>Be brief\n````", &held_out]
    {
        assert!(card.contains(words), "{words} is not in {card}");
    }
    for file in ["README.md", "adapter_config.json", "temper.json", "tokenizer_config.json"] {
        let text = site.text(NAME, file);
        assert!(
            !text.contains("fixtures") && !text.contains("chats.jsonl") && !text.contains(TOKEN),
            "{text}"
        );
    }

    site.run("push @run/checkpoint-2 --hub-id team/part", 0, "optimizer.safetensors");
    assert_eq!(site.names("team/part"), ADAPTER_FILES);
    assert!(site.text("team/part", "README.md").contains("A checkpoint at step 2 of 2"));
}

#[test]
fn faults_of_the_name_and_the_token_show_before_training() {
    let mut site = Site::new();
    let push = format!("{TRAIN} --push --hub-id");
    site.run(&format!("{TRAIN} --push"), 2, "--hub-id: is needed");
    site.run(&format!("{push} a/b/c"), 2, "is no Hub name");
    site.run(&format!("{} tiny --grid seed=1,2", push.replacen("train", "sweep", 1)), 2, "temper push");
    site.check(site.command(&format!("{push} tiny")).env("HF_HUB_OFFLINE", "1"), 1, "offline");
    site.run(&format!("{push} other/tiny"), 1, "may not write to `other/tiny`");
    site.hub.put("me/open", "a", "a");
    site.run(&format!("{push} open --private"), 2, "me/open is public");
    site.hub.state().ignores_visibility = true;
    site.run(&format!("{push} misread"), 2, "me/misread is public");
    for (token, words) in
        [("", "needs a token"), ("made-up-stale", "does not accept"), (READ_TOKEN, "only read")]
    {
        site.token = token;
        site.run(&format!("{push} tiny"), 1, words);
    }
    assert!(!site.scratch.path("run").exists());
    fs::create_dir_all(site.scratch.path("run/merged-for-hub")).unwrap();
    site.run(&format!("{push} tiny"), 1, "move it away");
}

#[test]
fn a_smoke_run_checks_the_token_and_makes_nothing() {
    let site = Site::new();
    let mut smoke = site.command(&format!("{TRAIN} --smoke --push --hub-id tiny"));
    site.check(smoke.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), 0, "a smoke run uploads nothing to me/tiny");
    assert_eq!((site.hub.count("whoami"), site.hub.count("POST")), (1, 0));
}

#[test]
fn a_failed_upload_leaves_the_result_and_a_command_that_works() {
    let site = Site::new();
    site.hub.state().faults.extend([("/commit", Fault::Status(503)); 5]);
    let [_, said] = site.run(&format!("{TRAIN} --push --hub-id tiny"), 1, "safe on disk");
    assert!(site.names(NAME).is_empty());
    let sent = site.hub.count("PUT ");

    let [out, _] = site.run(said.split_once("to try again: temper ").unwrap().1, 0, "uploaded to");
    assert_eq!(out.trim(), format!("{}/{NAME}", site.hub.endpoint));
    let on_disk = fs::read(site.scratch.path("run/merged-for-hub/model.safetensors")).unwrap();
    assert!(site.hub.files(NAME)["model.safetensors"] == on_disk);
    assert_eq!(site.hub.count("PUT "), sent);

    fs::remove_file(site.scratch.path("run/run_metrics.json")).unwrap();
    site.run("push @run --hub-id tiny", 1, "has not finished");
}

#[test]
fn only_the_model_and_what_is_asked_for_leave_the_folder() {
    let site = Site::new();
    site.run("push @absent --hub-id tiny", 1, "absent");
    site.run("push . --hub-id tiny", 1, "holds no weights");
    site.copy_model();
    let path = |name: &str| site.scratch.path("model").join(name);
    for name in [".env", "notes.txt", "optimizer.pt", "train.jsonl", "../outside"] {
        fs::write(path(name), "private").unwrap();
    }
    site.run("push @model --hub-id tiny --include ../outside", 2, "no name inside the folder");
    site.run("push @model --hub-id tiny --push-adapter", 2, "holds no adapter");
    #[cfg(unix)]
    for (target, words) in [("../outside", "leads out of the folder"), (".env", "no part of a model")] {
        std::os::unix::fs::symlink(target, path("README.md")).unwrap();
        site.run("push @model --hub-id tiny", 1, words);
        fs::remove_file(path("README.md")).unwrap();
    }
    fs::write(path("model.safetensors.index.json"), r#"{"weight_map": {"a": "lost.safetensors"}}"#).unwrap();
    site.run("push @model --hub-id tiny", 1, "lacks lost.safetensors");
    fs::remove_file(path("model.safetensors.index.json")).unwrap();
    assert_eq!(site.hub.count(""), 0);

    let push = "push @model --hub-id tiny --include notes.txt --commit-message First --json";
    let [out, _] = site.run(push, 0, "): optimizer.pt, train.jsonl\n");
    let expected = "README.md chat_template.jinja config.json generation_config.json model.safetensors notes.txt \
                    tokenizer.json tokenizer_config.json";
    assert_eq!(site.names(NAME).join(" "), expected);
    assert_eq!(out.parse::<Value>().unwrap()["commit"], site.hub.state().repos[NAME].head());
    assert_eq!(site.hub.state().repos[NAME].messages, ["First"]);
}

#[test]
fn an_upload_replaces_old_weights_and_keeps_the_owners_work() {
    let site = Site::new();
    for file in [
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "tiny.gguf",
        "adapter_config.json",
    ] {
        site.hub.put(NAME, file, "old");
    }
    site.hub.put(NAME, "README.md", "---\nlicense: mit\n---\n");
    let before = site.hub.files(NAME);
    for command in ["push qwen3", &format!("{TRAIN} --push")] {
        site.run(&format!("{command} --hub-id tiny"), 2, "say --private false");
    }
    assert!(site.hub.files(NAME) == before && !site.scratch.path("run").exists());
    let [_, said] = site.run("push qwen3 --hub-id tiny --private false", 0, "uploaded to");
    assert!(said.contains("also holds an adapter"), "{said}");
    let old = site.hub.files(NAME).into_iter().filter(|(_, bytes)| bytes == b"old").map(|(name, _)| name);
    assert_eq!(old.collect::<Vec<_>>(), ["adapter_config.json", "tiny.gguf"]);
    assert!(site.text(NAME, "README.md").starts_with("---\nlicense: mit\nlibrary_name: transformers\n"));

    site.hub.put(NAME, "README.md", "# Mine");
    site.run("push qwen3 --hub-id tiny --private false", 0, "keeps its model card");
    assert_eq!(site.text(NAME, "README.md"), "# Mine");
    site.copy_model();
    fs::write(site.scratch.path("model/README.md"), "# From the folder").unwrap();
    site.run("push @model --hub-id tiny --private false", 0, "uploaded to");
    assert_eq!(site.text(NAME, "README.md"), "# From the folder");
}

#[test]
fn a_hub_name_is_resolved_once_and_an_adapter_keeps_to_that_commit() {
    let site = Site::new();
    site.run("push qwen3 --hub-id base", 0, "uploaded to");
    site.hub.state().seen.clear();
    site.run(&TRAIN.replace("qwen3", "me/base"), 0, "saved the adapter");
    assert_eq!((site.hub.count("/revision/"), site.hub.count("/tree/")), (1, 1));
    site.hub.state().seen.clear();
    site.loss("--model me/base");
    assert_eq!(site.hub.count(""), 1);

    site.hub.put("me/base", "model.safetensors", "other weights");
    site.loss("--adapter @run/adapter");
    assert_eq!(site.hub.count(""), 1);
    site.run("push @run --hub-id tiny", 0, "uploaded to");
    assert!(site.text(NAME, "README.md").contains("\nbase_model: me/base\nbase_model_relation: finetune\n"));
}

#[test]
fn an_export_gets_the_card_of_the_run_that_is_named() {
    let site = Site::new();
    site.run(TRAIN, 0, "saved the adapter");
    let path = site.scratch.path("run/training_config.json");
    let mut settings: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    settings["dataset"] = ["owner/set/main:train", "private/notes"].into_iter().collect();
    fs::write(path, settings.to_string()).unwrap();
    fs::create_dir_all(site.scratch.path("hub/datasets--owner--set")).unwrap();

    for (name, format, words) in [
        (
            "nf4",
            "nf4",
            "A quantised model based on a local model, `qwen3`, trained with temper by supervised",
        ),
        ("gguf", "gguf", "llama-cli -hf me/gguf"),
        ("lora", "gguf --adapter-only", "A LoRA adapter in GGUF"),
    ] {
        site.run(&format!("export --adapter @run/adapter --output-dir @{name} --format {format}"), 0, "");
        let [_, said] = site.run(&format!("push @{name} --hub-id {name} --run @run"), 0, "uploaded to");
        assert!(!said.contains("left out"), "{said}");
        let card = site.text(&format!("me/{name}"), "README.md");
        assert!(card.contains(words) && card.contains("\ndatasets:\n- owner/set\ntags:"), "{card}");
        assert!(
            card.contains("local files") && !card.contains("notes") && !card.contains("base_model"),
            "{card}"
        );
    }
}
