//! A process that runs trials for its parent. A kernel's fault ends only that process's context.
//!
//! It is this same program, started again with [`ARGUMENT`]. Each side sends lines of JSON.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::switches;
use super::trial::{Report, Trial};
use crate::{Device, DeviceChoice};

const ARGUMENT: &str = "--temper-self-check";

/// Whether this program's `main` would serve a parent. Any other must never be started again.
static IS_HOSTED: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
enum Message {
    Started(Result<(), String>),
    Running(Option<String>),
    /// How many of cuBLASLt's algorithms it has rejected so far.
    Rejected(usize),
    Done(Report),
}

/// Serves a parent and ends the process, if that is what it was started for.
pub(in crate::device) fn host() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_none_or(|first| first != ARGUMENT) {
        return IS_HOSTED.store(true, Ordering::Relaxed);
    }
    serve(arguments.next().and_then(|device| device.to_str()?.parse().ok()).unwrap_or(DeviceChoice::Cpu));
    process::exit(1);
}

pub(super) fn is_hosted() -> bool {
    IS_HOSTED.load(Ordering::Relaxed)
}

fn send(message: &Message) {
    // Without a parent, the input has ended too.
    drop(writeln!(io::stdout(), "\n{}", serde_json::json!(message)));
}

fn serve(device: DeviceChoice) {
    let (sender, trials) = channel::<Trial>();
    // On a thread of its own, so that a hung kernel does not outlive the parent.
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        lines.map_while(|line| serde_json::from_str(&line).ok()).for_each(|trial| drop(sender.send(trial)));
        // SAFETY: this only ends the process. It skips the driver's exit handlers, which would wait for the kernel.
        unsafe { libc::_exit(0) }
    });
    let gpu = match switches::apply_environment().and_then(|_| Device::choose(device)) {
        Ok((Device::Gpu(gpu), _)) => gpu,
        other => return send(&Message::Started(Err(other.map_or_else(|it| it.to_string(), |it| it.1)))),
    };
    send(&Message::Started(Ok(())));
    for trial in trials {
        let report = trial.run(gpu, |kernel| send(&Message::Running(kernel.map(String::from))));
        send(&Message::Rejected(gpu.rejected_algorithms()));
        send(&Message::Done(report));
    }
}

/// The parent's side. An `Err` is a failure that says nothing of any kernel.
pub(super) struct Child {
    process: process::Child,
    messages: Receiver<Message>,
    errors: File,
    /// The longest that it may stay silent.
    limit: Duration,
    pub rejected_algorithms: usize,
}

impl Child {
    pub fn start(device: DeviceChoice, limit: Duration) -> Result<Self, String> {
        let program = platform::process::own_program().map_err(|error| error.to_string())?;
        Self::spawn(Command::new(program).arg(ARGUMENT).arg(device.to_string()), limit)
    }

    fn spawn(command: &mut Command, limit: Duration) -> Result<Self, String> {
        let mut spawn = || {
            let errors = tempfile::tempfile()?;
            let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?);
            io::Result::Ok((process.spawn()?, errors))
        };
        let (mut process, errors) = spawn().map_err(|error| error.to_string())?;
        let (output, (sender, messages)) = (process.stdout.take().expect("it is piped"), channel());
        thread::spawn(move || {
            // A driver may print too.
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.filter_map(|line| serde_json::from_slice(&line).ok()).try_for_each(|it| sender.send(it))
        });
        let mut child = Self { process, messages, errors, limit, rejected_algorithms: 0 };
        match child.messages.recv_timeout(limit) {
            Ok(Message::Started(started)) => started.map(|()| child),
            Err(RecvTimeoutError::Timeout) => Err(child.silence()),
            _ => Err(child.ending().unwrap_or_else(|cause| cause)),
        }
    }

    /// After anything but [`Report::Compared`] it is of no more use.
    pub fn run(&mut self, trial: &Trial) -> Result<Report, String> {
        let input = self.process.stdin.as_mut().expect("it is piped");
        input.write_all(format!("{}\n", serde_json::json!(trial)).as_bytes()).map_err(|it| it.to_string())?;
        let mut kernel = None;
        let report = loop {
            match self.messages.recv_timeout(self.limit) {
                Ok(Message::Running(running)) => kernel = running,
                Ok(Message::Rejected(count)) => self.rejected_algorithms = count,
                Ok(Message::Done(report)) => break report,
                Ok(Message::Started(_)) => {}
                Err(RecvTimeoutError::Timeout) => break Report::Faulted { kernel, cause: self.silence() },
                Err(RecvTimeoutError::Disconnected) => {
                    break Report::Faulted { kernel, cause: self.ending()? };
                }
            }
        };
        report.lack_of_memory().map(String::from).map_or(Ok(report), Err)
    }

    fn silence(&self) -> String {
        format!("it did not finish within {} s", self.limit.as_secs_f64())
    }

    /// How it crashed, with its last words.
    fn ending(&mut self) -> Result<String, String> {
        let (status, mut errors) = (self.process.wait().map_err(|error| error.to_string())?, Vec::new());
        drop(self.errors.rewind().and_then(|()| self.errors.read_to_end(&mut errors)));
        let errors = String::from_utf8_lossy(&errors);
        let last = errors.lines().rfind(|line| !line.trim().is_empty()).map(|line| format!(": {line:.300}"));
        let cause = format!("its process ended with {status}{}", last.unwrap_or_default());
        if platform::process::was_stopped(status) { Err(cause) } else { Ok(cause) }
    }
}

impl Drop for Child {
    /// Its memory on the card is free when this returns.
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use burn::tensor::DType;

    use super::*;
    use crate::device::suite::{Case, Subject};

    /// A child that gets through `attend`, and does `then` in `attend_backward`.
    fn report(then: &str) -> Result<Report, String> {
        let script = format!(
            r#"echo 'noise'; echo '{{"Started":{{"Ok":null}}}}'; read trial
            for kernel in '"attend"' null '"attend_backward"'; do echo "{{\"Running\":$kernel}}"; done
            {then}"#
        );
        let mut child = Child::spawn(Command::new("sh").args(["-c", &script]), Duration::from_secs(3))?;
        child.run(&Trial { case: Case { subject: Subject::Kernels(0), dtype: DType::F32 }, off: Vec::new() })
    }

    #[test]
    fn a_crash_or_a_hang_is_blamed_on_the_kernel_that_was_running() {
        for (then, expected) in [("echo boom >&2; exit 7", "7: boom"), ("exec sleep 600", "within 3 s")] {
            let Ok(Report::Faulted { kernel, cause }) = report(then) else { panic!("{then}") };
            assert!(kernel.as_deref() == Some("attend_backward") && cause.ends_with(expected), "{cause}");
        }
        assert_eq!(report(r#"echo '{"Done":{"Compared":[]}}'"#), Ok(Report::Compared(Vec::new())));
    }

    #[test]
    fn no_kernel_is_blamed_for_a_signal_or_a_lack_of_memory() {
        assert!(report("kill -s KILL $$").unwrap_err().contains("SIGKILL"));
        let lack = r#"echo '{"Done":{"Faulted":{"kernel":"attend","cause":"CUDA_ERROR_OUT_OF_MEMORY"}}}'"#;
        assert_eq!(report(lack).unwrap_err(), "CUDA_ERROR_OUT_OF_MEMORY");
    }
}
