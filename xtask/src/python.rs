//! The Python stack, in a virtual environment of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{process, workspace};

pub struct Python {
    interpreter: PathBuf,
}

impl Python {
    /// Creates `~/.cache/temper/peer` if need be, and installs whatever it lacks.
    pub fn set_up() -> Result<Self> {
        Self::set_up_in("peer", "requirements.txt", "the Python peer, several gigabytes,")
    }

    /// The same for `~/.cache/temper/clients`, which has OpenAI's client and lm-eval, and no PyTorch.
    pub fn set_up_clients() -> Result<Self> {
        Self::set_up_in("clients", "requirements-clients.txt", "the API's clients")
    }

    /// The same for `~/.cache/temper/packaging`, which has the tools that pack and install a wheel.
    pub fn set_up_packaging() -> Result<Self> {
        Self::set_up_in("packaging", "requirements-dist.txt", "uv and wheel")
    }

    /// The same for `~/.cache/temper/trackers`, which has MLflow and the W&B client.
    pub fn set_up_trackers() -> Result<Self> {
        Self::set_up_in("trackers", "requirements-trackers.txt", "MLflow and W&B")
    }

    fn set_up_in(folder: &str, requirements: &str, what: &str) -> Result<Self> {
        let venv = workspace::cache(folder)?;
        let programs = venv.join(if cfg!(windows) { "Scripts" } else { "bin" });
        if !programs.join(workspace::executable("pip")).exists() {
            eprintln!("installing {what} in {}", venv.display());
            process::run(Command::new("python3").args(["-m", "venv"]).arg(&venv))
                .context("this needs Python 3.11 or later, with its venv module")?;
        }
        let interpreter = programs.join(workspace::executable("python"));
        // With every pinned version present, pip changes nothing and opens no connection.
        let mut pip = Command::new(&interpreter);
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--requirement"]);
        process::run_visibly(pip.arg(workspace::path("xtask/python").join(requirements)))
            .with_context(|| format!("cannot set up {}; delete it to start afresh", venv.display()))?;
        Ok(Self { interpreter })
    }

    /// A script of `xtask/python`. It runs offline, or importing bitsandbytes would fetch code from the Hub.
    pub fn script(&self, name: &str) -> Command {
        let mut command = self.online_script(name);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// One of Python's own programs, such as `pip`.
    pub fn module(&self, name: &str) -> Command {
        let mut command = Command::new(&self.interpreter);
        command.args(["-m", name]);
        command
    }

    /// A program that a package has installed.
    pub fn program(&self, name: &str) -> PathBuf {
        self.interpreter.with_file_name(workspace::executable(name))
    }

    /// The folder of a package.
    pub fn package(&self, name: &str) -> Result<PathBuf> {
        let script = format!("import json, {name}; print(json.dumps({name}.__path__[0]))");
        process::run(Command::new(&self.interpreter).args(["-c", &script]))?.json()
    }

    /// The folder of a model, so that both programs read the same files and neither is timed downloading.
    pub fn model_folder(&self, name: &str) -> Result<PathBuf> {
        if Path::new(name).is_dir() {
            return Ok(std::path::absolute(name)?);
        }
        process::run(self.online_script("fetch_model.py").arg(name))?.json()
    }

    fn online_script(&self, name: &str) -> Command {
        let mut command = Command::new(&self.interpreter);
        command.arg(workspace::path("xtask/python").join(name));
        command
    }
}
