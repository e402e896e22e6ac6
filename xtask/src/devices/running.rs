//! A `temper train` in the background, to be watched and disturbed.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use crate::process;
use crate::program::Options;

/// A run that takes longer has hung.
const LONGEST: Duration = Duration::from_secs(600);

pub struct Running {
    child: Child,
    messages: NamedTempFile,
}

fn until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < LONGEST, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

pub fn signal(id: u32, name: &str) -> Result<()> {
    process::run(Command::new("sh").args(["-c", &format!("kill -s {name} {id}")])).map(drop)
}

impl Running {
    /// `launcher` is the words before the program's own, if any.
    pub fn start(launcher: &[impl AsRef<OsStr>], temper: &Path, options: &Options) -> Result<Self> {
        let mut words = launcher.iter().map(AsRef::as_ref).chain([temper.as_os_str()]);
        let (mut command, messages) = (Command::new(words.next().unwrap_or_default()), NamedTempFile::new()?);
        options.apply(command.args(words).arg("train"));
        let log = messages.as_file();
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        Ok(Self { child, messages })
    }

    pub fn directly(temper: &Path, options: &Options) -> Result<Self> {
        Self::start(&[] as &[&str], temper, options)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn messages(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.messages)?).into())
    }

    /// Returns when the run in `folder` has logged `step`, and this part of it has started.
    pub fn reach(&mut self, folder: &Path, step: usize) -> Result<()> {
        until("a step", || {
            ensure!(self.child.try_wait()?.is_none(), "the run ended early:\n{}", self.messages()?);
            let logged = fs::read_to_string(folder.join("metrics.jsonl")).unwrap_or_default();
            Ok(self.messages()?.contains("trainable parameters")
                && logged.contains(&format!("\"step\":{step},")))
        })
    }

    /// The id of the process of this `rank`, among those that this one has started.
    pub fn worker(&self, rank: usize) -> Result<u32> {
        let mut ids = vec![self.id()];
        while let Some(id) = ids.pop() {
            let variables = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
            let is_rank =
                |pair: &[u8]| ["PMI_RANK", "RANK"].iter().any(|it| pair == format!("{it}={rank}").as_bytes());
            if variables.split(|byte| *byte == 0).any(is_rank) {
                return Ok(id);
            }
            let children = process::run(Command::new("pgrep").args(["-P", &id.to_string()]));
            ids.extend(
                children.iter().flat_map(|it| it.stdout.lines()).filter_map(|id| id.parse::<u32>().ok()),
            );
        }
        anyhow::bail!("there is no process {rank}")
    }

    /// How it ended, and all that it printed.
    pub fn finish(mut self) -> Result<(ExitStatus, String)> {
        until("the run's end", || Ok(self.child.try_wait()?.is_some()))?;
        Ok((self.child.wait()?, self.messages()?))
    }

    pub fn succeed(self) -> Result<String> {
        let (status, messages) = self.finish()?;
        ensure!(status.success(), "the run failed ({status}):\n{messages}");
        Ok(messages)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

/// The last line of `messages` that is an error.
pub fn error(messages: &str) -> &str {
    messages.lines().rfind(|line| line.starts_with("error")).unwrap_or(messages)
}
