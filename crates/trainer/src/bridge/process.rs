//! A child process that answers each line with a line, and ends when temper does.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use platform::process::Group;

const MAX_REPLY_BYTES: u64 = 16 << 20;
/// How long a child has to end by itself once its input is closed.
const GRACE: Duration = Duration::from_secs(1);
/// How long the last lines of a child that has ended may take to arrive.
const LAST_LINES: Duration = Duration::from_millis(50);

/// Why a child gave no answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it gave no answer in {0:?}")]
    Stalled(Duration),
    #[error("it ended without an answer ({0})")]
    Ended(ExitStatus),
    /// An exception of Python's, with its traceback.
    #[error("{0}")]
    Raised(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) struct Process {
    child: Child,
    requests: Option<Sender<String>>,
    replies: Receiver<io::Result<String>>,
    /// The requests that have had no reply, and since when the next one has been awaited.
    awaited: usize,
    since: Instant,
    /// Dropped after the child has had its time to end.
    _group: Group,
}

impl Process {
    pub fn start(mut command: Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        let group = Group::around(&mut command);
        let mut child = command.spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");

        // A thread for each pipe, since a stalled child blocks a write as surely as a read.
        let ((requests, to_send), (received, replies)) = (channel::<String>(), channel());
        std::thread::spawn(move || to_send.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        std::thread::spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let mut line = Vec::new();
                let read = match output.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line) {
                    Ok(0) => return,
                    Ok(bytes) if bytes as u64 == MAX_REPLY_BYTES => {
                        Err(io::Error::other(format!("its answer is over {} MiB", MAX_REPLY_BYTES >> 20)))
                    }
                    read => read.map(|_| String::from_utf8_lossy(&line).into_owned()),
                };
                if received.send(read).is_err() {
                    return;
                }
            }
        });
        Ok(Self {
            child,
            requests: Some(requests),
            replies,
            awaited: 0,
            since: Instant::now(),
            _group: group,
        })
    }

    /// Queues one line, and does not wait.
    pub fn send(&mut self, request: &serde_json::Value) {
        if self.awaited == 0 {
            self.since = Instant::now();
        }
        self.awaited += 1;
        // If the writer has gone, so has the child, and `poll` says how.
        self.requests.as_ref().and_then(|requests| requests.send(format!("{request}\n")).ok());
    }

    /// The next line, if it has come. The child has `patience` for each, counted from the one before.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<String>, Fault> {
        let line = match self.replies.try_recv() {
            Ok(line) => Some(line),
            // A child of its own may keep the pipe open after it has gone.
            Err(TryRecvError::Empty) if self.child.try_wait()?.is_some() => {
                self.replies.recv_timeout(LAST_LINES).ok()
            }
            Err(TryRecvError::Empty) if self.since.elapsed() < patience => return Ok(None),
            Err(TryRecvError::Empty) => return Err(Fault::Stalled(patience)),
            Err(TryRecvError::Disconnected) => None,
        };
        let Some(line) = line else { return Err(Fault::Ended(self.end()?)) };
        (self.awaited, self.since) = (self.awaited.saturating_sub(1), Instant::now());
        Ok(Some(line?))
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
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
