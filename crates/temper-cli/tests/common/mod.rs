//! Running the program on the fixtures.

#![allow(dead_code, reason = "each test file uses its own part of this")]

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub fn fixtures() -> PathBuf {
    test_support::fixture("")
}

/// The fixtures that hold their own `cases.json`.
pub fn compact_families() -> Vec<String> {
    let names = fixtures().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| fixtures().join(name).join("cases.json").exists()).collect();
    names.sort();
    names
}

/// A folder for one test's outputs and caches.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The program, in the fixtures' folder. `@name` in `args` stands for a path in this one.
    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_temper"));
        let argument = |word: &str| word.strip_prefix('@').map_or(word.into(), |name| self.path(name));
        command.args(args.split_whitespace().map(argument)).current_dir(fixtures());
        command
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("HF_HOME", self.path("hub"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn run(&self, args: &str) -> Output {
        self.command(args).output().unwrap()
    }

    /// Standard output and standard error of a run that must succeed.
    #[track_caller]
    pub fn succeed(&self, args: &str) -> (String, String) {
        let output = self.run(args);
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{args}\n{err}");
        (out, err)
    }

    /// Checks that a run exits with `code`, and that its message has `cause` in it.
    #[track_caller]
    pub fn fail(&self, args: &str, code: i32, cause: &str) {
        let output = self.run(args);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && message.contains(cause),
            "{args}\n{}: {message}",
            output.status
        );
    }

    pub fn json(&self, args: &str) -> Value {
        serde_json::from_str(&self.succeed(args).0).unwrap()
    }

    pub fn lines(&self, file: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(file)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn adapter_bytes(&self, run: &str) -> Vec<u8> {
        std::fs::read(self.path(run).join("adapter/adapter_model.safetensors")).unwrap()
    }
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A fixture's model as `@copy`, to be changed.
pub fn copy_fixture(scratch: &Scratch, name: &str, copy: &str) {
    std::fs::create_dir(scratch.path(copy)).unwrap();
    for file in fixtures().join(name).read_dir().unwrap().flatten().filter(|file| file.path().is_file()) {
        std::fs::copy(file.path(), scratch.path(copy).join(file.file_name())).unwrap();
    }
}

pub fn edit(scratch: &Scratch, file: &str, change: impl FnOnce(&mut Value)) {
    let mut settings = read_json(&scratch.path(file));
    change(&mut settings);
    std::fs::write(scratch.path(file), settings.to_string()).unwrap();
}

#[track_caller]
pub fn assert_near(found: &Value, expected: &Value, tolerance: f64) {
    let (found, expected) = (found.as_f64().unwrap(), expected.as_f64().unwrap());
    assert!((found - expected).abs() <= tolerance * expected.abs(), "{found}, expected {expected}");
}
