//! A reward computed by a child process that lives as long as the run.
//!
//! For each batch it gets one line, a JSON array of `{"prompt", "completion", "columns"}`, and
//! answers with one line, a JSON array of numbers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use objectives::rewards::{Attempt, Reward, RewardError};
use serde_json::{Value, json};

use crate::{Error, Result};

const MAX_REPLY_BYTES: u64 = 16 << 20;
/// How long a child has to end by itself once its input is closed.
const GRACE: Duration = Duration::from_secs(1);
/// How often a wait for an answer looks whether the child still lives.
const POLL: Duration = Duration::from_millis(50);

pub(super) struct CommandReward {
    words: Vec<String>,
    timeout: Duration,
    /// Dropped after a fault, so that a retry starts it afresh.
    process: Option<Process>,
}

struct Process {
    child: Child,
    requests: Option<Sender<String>>,
    replies: Receiver<io::Result<String>>,
    /// Dropped after the child has had its time to end.
    _group: Group,
}

/// A process group that is killed when this is dropped, and when temper ends in any other way.
///
/// Its leader is a shell that waits for the end of a pipe, which only this process holds open.
struct Group(Option<Child>);

impl Group {
    /// Puts `command` in a new group, where Ctrl-C cannot kill it under the step that is to be saved.
    #[cfg(unix)]
    fn around(command: &mut Command) -> Self {
        use std::os::unix::process::CommandExt;
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", "trap '' HUP INT TERM; read -r line; kill -s KILL 0"]).process_group(0);
        // Where there is no shell, the child leads the group, and only it is ended.
        let leader = leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        command.process_group(leader.as_ref().map_or(0, |leader| leader.id() as i32));
        Self(leader)
    }

    #[cfg(not(unix))]
    fn around(_: &mut Command) -> Self {
        Self(None)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        self.0.as_mut().map(Child::wait);
    }
}

impl Process {
    fn start(words: &[String]) -> io::Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        let group = Group::around(&mut command);
        let mut child = command.spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");

        // A thread for each pipe, since a stalled child blocks a write as surely as a read.
        let ((requests, to_send), (received, replies)) = (channel::<String>(), channel());
        std::thread::spawn(move || to_send.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        std::thread::spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let mut line = String::new();
                let read = output.by_ref().take(MAX_REPLY_BYTES).read_line(&mut line);
                if matches!(read, Ok(0)) || received.send(read.map(|_| line)).is_err() {
                    return;
                }
            }
        });
        Ok(Self { child, requests: Some(requests), replies, _group: group })
    }

    fn exchange(&mut self, request: String, timeout: Duration) -> Result<String, RewardError> {
        if let Ok(unasked) = self.replies.try_recv() {
            return Err(format!(
                "it printed {} unasked; print anything else to standard error",
                excerpt(&unasked?)
            )
            .into());
        }
        // If the writer has gone, so has the child, and the wait below says how.
        self.requests.as_ref().and_then(|requests| requests.send(request).ok());
        let (deadline, mut has_ended) = (Instant::now() + timeout, false);
        loop {
            match self.replies.recv_timeout(POLL) {
                Ok(reply) => return Ok(reply?),
                // A child of its own may keep the pipe open after it has gone.
                Err(RecvTimeoutError::Timeout) if !has_ended => has_ended = self.child.try_wait()?.is_some(),
                Err(_) => return Err(self.crash()),
            }
            if !has_ended && Instant::now() >= deadline {
                let advice = "flush after each line, or raise --reward-timeout";
                return Err(format!("it gave no answer in {timeout:?}; {advice}").into());
            }
        }
    }

    fn crash(&mut self) -> RewardError {
        self.end().map_or_else(Into::into, |status| format!("it ended without an answer ({status})").into())
    }

    fn end(&mut self) -> io::Result<std::process::ExitStatus> {
        self.requests = None;
        let deadline = Instant::now() + GRACE;
        while self.child.try_wait()?.is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end().ok();
    }
}

fn excerpt(line: &str) -> String {
    format!("{:?}", line.trim().chars().take(120).collect::<String>())
}

impl CommandReward {
    /// `command` is split into words as a shell would split it, but no shell runs.
    pub fn start(command: &str, timeout: Duration) -> Result<Self> {
        let refuse = |cause: String| Error::option("reward-command", cause);
        let words = shlex::split(command).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| refuse("it is empty, or has an open quote".into()))?;
        let process = Process::start(&words)
            .map_err(|cause| refuse(format!("cannot start {:?}: {cause}", words[0])))?;
        Ok(Self { words, timeout, process: Some(process) })
    }
}

impl Reward for CommandReward {
    fn name(&self) -> String {
        "command".into()
    }

    fn score(&mut self, attempts: &[Attempt<'_>]) -> Result<Vec<f64>, RewardError> {
        let describe = |attempt: &Attempt<'_>| json!({"prompt": attempt.prompt, "completion": attempt.completion, "columns": attempt.columns});
        let mut process = self.process.take().map_or_else(|| Process::start(&self.words), Ok)?;
        if process.child.try_wait()?.is_some() {
            return Err(process.crash());
        } else if attempts.is_empty() {
            self.process = Some(process);
            return Ok(Vec::new());
        }
        let reply = process
            .exchange(format!("{}\n", attempts.iter().map(describe).collect::<Value>()), self.timeout)?;
        let number = |score: &Value| score.as_f64().or(score.as_bool().map(f64::from));
        let scores = serde_json::from_str::<Vec<Value>>(&reply)
            .ok()
            .and_then(|scores| scores.iter().map(number).collect());
        let scores = scores
            .ok_or_else(|| format!("its answer {} is not a JSON array of finite numbers", excerpt(&reply)))?;
        self.process = Some(process);
        Ok(scores)
    }
}
