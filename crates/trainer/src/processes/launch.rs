//! Starting a process for each device of this machine, and watching them.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use engine::{Device, MpiLauncher, Placement};
use serde::de::DeserializeOwned;

use super::Task;
use super::worker::{self, Fault, Message, Order, encode};
use crate::{Error, Events, Result};

const POLL: Duration = Duration::from_millis(20);
/// How long the others have to end by themselves, once one has.
const GRACE: Duration = Duration::from_secs(10);

/// The workers, or the `mpiexec` that holds them. Any that are left end with this.
struct Children {
    children: Vec<Child>,
    /// What `mpiexec` has said of the workers' ends.
    report: Option<Arc<Mutex<String>>>,
}

impl Children {
    fn start(count: usize, is_cpu: bool, folder: &Path, socket: &Path) -> Result<Self> {
        let program = env::current_exe().map_err(unstarted)?;
        let mut own = Self { children: Vec::new(), report: is_cpu.then(Arc::default) };
        let commands = match &own.report {
            Some(_) => {
                let mut command = MpiLauncher::find()?.local(count);
                command.arg(program).stdout(Stdio::piped()).stderr(Stdio::piped());
                Placement::variables().for_each(|name| _ = command.env_remove(name));
                vec![command]
            }
            None => on_cards(&program, count, folder).map_err(unstarted)?,
        };
        for mut command in commands {
            // In a group of their own they miss the terminal's Ctrl-C, at which Open MPI would kill them unsaved.
            command.env(worker::VARIABLE, socket).stdin(Stdio::null()).process_group(0);
            own.children.push(command.spawn().map_err(unstarted)?);
        }
        if let Some((report, launcher)) = own.report.as_ref().zip(own.children.first_mut()) {
            launcher.stdout.take().into_iter().for_each(|lines| sift(lines, report.clone(), |_| true));
            launcher
                .stderr
                .take()
                .into_iter()
                .for_each(|lines| sift(lines, report.clone(), MpiLauncher::is_report));
        }
        Ok(own)
    }

    fn any_has_exited(&mut self) -> Option<usize> {
        self.children.iter_mut().position(|child| !matches!(child.try_wait(), Ok(None)))
    }

    fn wait(&mut self, most: Duration) {
        let start = Instant::now();
        while start.elapsed() < most && self.children.iter_mut().any(|it| matches!(it.try_wait(), Ok(None))) {
            thread::sleep(POLL);
        }
    }

    /// How a process ended that gave no result.
    fn cause_of_death(&mut self, rank: usize) -> String {
        // The launcher's last lines may still be on their way.
        thread::sleep(5 * POLL);
        let found = match &self.report {
            Some(report) => report.lock().ok().and_then(|text| MpiLauncher::cause_of_death(&text, rank)),
            None => self.children[rank].try_wait().ok().flatten().map(|status| status.to_string()),
        };
        found.map(|cause| format!(": {cause}")).unwrap_or_default()
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

/// Keeps the lines that are the launcher's own, and passes on the rest, such as what a reward function prints.
fn sift(lines: impl Read + Send + 'static, report: Arc<Mutex<String>>, is_kept: fn(&str) -> bool) {
    thread::spawn(move || {
        for line in BufReader::new(lines).split(b'\n').map_while(io::Result::ok) {
            let line = String::from_utf8_lossy(&line) + "\n";
            match report.lock() {
                Ok(mut report) if is_kept(&line) => report.push_str(&line),
                _ => drop(io::stderr().write_all(line.as_bytes())),
            }
        }
    });
}

fn unstarted(error: io::Error) -> Error {
    Error::Device(format!("the processes could not be started: {error}"))
}

/// A command for each card, with torchrun's variables. They meet on loopback.
fn on_cards(program: &Path, count: usize, folder: &Path) -> io::Result<Vec<Command>> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let command = |rank: usize| {
        let mut command = Command::new(program);
        command.envs(
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", count)]
                .map(|(name, it)| (name, it.to_string())),
        );
        // The folder's name is random.
        command
            .env("MASTER_ADDR", "127.0.0.1")
            .env("TEMPER_PORT", port.to_string())
            .env("TEMPER_JOB_ID", folder);
        command.env("NCCL_SOCKET_IFNAME", env::var_os("NCCL_SOCKET_IFNAME").unwrap_or("lo".into()));
        command
    };
    Ok((0..count).map(command).collect())
}

/// Passes on what a worker says under its rank, and then `None`.
fn listen(stream: UnixStream, messages: Sender<(usize, Option<Message>)>) {
    let (mut reader, mut own_rank) = (BufReader::new(stream), None);
    while let Ok(message) = rmp_serde::from_read(&mut reader) {
        if let Message::Started { rank, .. } = message {
            own_rank = Some(rank);
        }
        own_rank.into_iter().zip([message]).for_each(|(rank, it)| drop(messages.send((rank, Some(it)))));
    }
    own_rank.into_iter().for_each(|rank| drop(messages.send((rank, None))));
}

#[allow(unsafe_code)]
fn kill(id: u32) {
    // SAFETY: it takes two integers. The worker's connection is still open, so the id is still its own.
    unsafe { libc::kill(id.cast_signed(), libc::SIGKILL) };
}

pub(super) fn run<T: DeserializeOwned>(
    mut task: Task,
    stop: Option<&AtomicBool>,
    events: Events<'_>,
) -> Result<T> {
    if !worker::IS_HOSTED.load(Ordering::Relaxed) {
        let cause = "starts copies of this program; call `trainer::host_workers` first in its `main`, or start it \
                     with torchrun or mpiexec";
        return Err(Error::option("nproc-per-node", cause));
    }
    let (model, options) = task.parts();
    let (count, patience, is_cpu) = (options.devices(), options.patience(), Device::means_cpu(model.device));
    let given = model.given.clone();
    let order =
        encode(&Order { given, task: serde_json::to_string(&task).map_err(|it| unstarted(it.into()))? })?;

    // Only this user can enter the folder.
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("temper-").permissions(mode).tempdir().map_err(unstarted)?;
    let socket = folder.path().join("socket");
    let listener = UnixListener::bind(&socket).and_then(|it| it.set_nonblocking(true).map(|()| it));
    let (mut listener, mut children) =
        (Some(listener.map_err(unstarted)?), Children::start(count, is_cpu, folder.path(), &socket)?);

    let ((sender, messages), start) = (mpsc::channel(), Instant::now());
    let (mut streams, mut asked_to_stop) = (Vec::new(), 0);
    let (mut alive, mut ends, mut first_end, mut dead) = (BTreeMap::new(), BTreeMap::new(), None, None);
    while ends.len() < count && dead.is_none() && first_end.is_none_or(|at: Instant| at.elapsed() < GRACE) {
        if let Some(Ok((mut stream, _))) = listener.as_ref().map(UnixListener::accept) {
            let reader =
                stream.set_nonblocking(false).and_then(|()| stream.try_clone()).map_err(unstarted)?;
            let sender = sender.clone();
            thread::spawn(move || listen(reader, sender));
            // A worker that is gone shows below.
            drop(stream.write_all(&order));
            streams.push(stream);
            listener = listener.filter(|_| streams.len() < count);
        }
        if stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) {
            streams[asked_to_stop..].iter().for_each(|mut stream| drop(stream.write_all(&[0])));
            asked_to_stop = streams.len();
        }
        match messages.recv_timeout(POLL) {
            Ok((rank, Some(Message::Started { id, .. }))) => drop(alive.insert(rank, id)),
            Ok((_, Some(Message::Event(event)))) => events(event),
            Ok((rank, Some(Message::Ended(result)))) => {
                first_end.get_or_insert_with(Instant::now);
                ends.insert(rank, result);
            }
            Ok((rank, None)) => {
                alive.remove(&rank);
                dead = Some(rank).filter(|rank| !ends.contains_key(rank));
            }
            Err(_)
                if children.any_has_exited().is_some()
                    || listener.is_some() && start.elapsed() > patience =>
            {
                first_end.get_or_insert_with(Instant::now);
            }
            Err(_) => {}
        }
    }

    if ends.len() < count {
        messages
            .try_iter()
            .filter(|(_, message)| message.is_none())
            .for_each(|(rank, _)| _ = alive.remove(&rank));
        alive.into_values().for_each(kill);
    }
    children.wait(GRACE);
    // One that has ended with an error has the better account, since the launcher then kills the rest.
    if let Some(rank) = dead.filter(|_| ends.values().all(Result::is_ok)) {
        let cause = children.cause_of_death(rank);
        return Err(Error::Lost(format!(
            "process {rank} died{cause}; the same command goes on from whatever was saved"
        )));
    }
    let results = ends.into_values().collect::<Result<Vec<_>, Fault>>()?;
    match results.first().filter(|_| results.len() == count) {
        Some(result) => rmp_serde::from_slice(result).map_err(|error| Error::Misuse(error.to_string())),
        None => Err(Error::Lost(format!("only {} of the {count} processes started", streams.len()))),
    }
}
