//! Processes that have no MPI meet at process 0, over TCP. Their messages then go through it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_128;

use super::{GRACE, Link, named, stalled};

const MOST_FRAME_BYTES: u32 = 1 << 30;
/// For a connection to open, and for its first words.
const GREETING: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// A message, or why the job is over.
type Frame = Result<Vec<u8>, String>;

pub(super) struct Rendezvous {
    rank: usize,
    size: usize,
    /// Process 0 has one to each other process, in their order. Those have one to process 0.
    streams: Arc<Mutex<Vec<TcpStream>>>,
    frames: Mutex<Receiver<(usize, Frame)>>,
    has_lost: Arc<AtomicBool>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A failure to write shows on the reading side too, which reports it.
fn send(mut stream: &TcpStream, frame: Result<&[u8], &str>) {
    let bytes = frame.unwrap_or_else(str::as_bytes);
    let header = [&[u8::from(frame.is_ok())][..], &(bytes.len() as u32).to_le_bytes()].concat();
    drop(stream.write_all(&[&header, bytes].concat()));
}

fn receive(mut stream: &TcpStream) -> io::Result<Frame> {
    let mut header = [0; 5];
    stream.read_exact(&mut header)?;
    let [is_message, length @ ..] = header;
    let length = Some(u32::from_le_bytes(length)).filter(|length| *length <= MOST_FRAME_BYTES);
    let mut bytes = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
    stream.read_exact(&mut bytes)?;
    Ok(if is_message == 1 { Ok(bytes) } else { Err(String::from_utf8_lossy(&bytes).into()) })
}

/// What only process `rank` of `job` says.
fn greeting(job: &str, rank: usize) -> [u8; 16] {
    xxh3_128(format!("temper {job} {rank}").as_bytes()).to_le_bytes()
}

fn hear(mut stream: &TcpStream) -> io::Result<[u8; 16]> {
    let mut words = [0; 16];
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(GREETING))?;
    stream.read_exact(&mut words)?;
    stream.set_read_timeout(None)?;
    stream.set_nodelay(true).map(|()| words)
}

/// Admits each of the job's other processes once, and then listens no more.
fn admit(listener: TcpListener, job: &str, size: usize, deadline: Instant) -> Result<Vec<TcpStream>, String> {
    let (mut streams, (sender, greeted)) = (Vec::from_iter((1..size).map(|_| None)), mpsc::channel());
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr());
    let address = address.map_err(|error| error.to_string())?;
    while streams.iter().any(Option::is_none) {
        if let Ok((stream, _)) = listener.accept() {
            let sender = sender.clone();
            // A stranger that says nothing must not hold up the others.
            drop(
                thread::Builder::new().spawn(move || drop(hear(&stream).map(|it| sender.send((it, stream))))),
            );
        }
        if let Ok((words, mut stream)) = greeted.recv_timeout(POLL)
            && let Some(rank) = (1..size).find(|rank| greeting(job, *rank) == words)
            && streams[rank - 1].is_none()
            && stream.write_all(&greeting(job, 0)).is_ok()
        {
            streams[rank - 1] = Some(stream);
        } else if Instant::now() > deadline {
            let absent = Vec::from_iter((1..size).filter(|rank| streams[rank - 1].is_none()));
            let cause = format!(
                "{} did not join at {address} within --ddp-timeout; check that every machine reaches that address",
                named(&absent)
            );
            streams.iter().flatten().for_each(|stream| send(stream, Err(&cause)));
            return Err(cause);
        }
    }
    Ok(streams.into_iter().flatten().collect())
}

fn call(addresses: &[SocketAddr], job: &str, rank: usize, deadline: Instant) -> Result<TcpStream, String> {
    let attempt = |address: &SocketAddr| {
        let mut stream = TcpStream::connect_timeout(address, GREETING).map_err(|error| error.to_string())?;
        match stream.write_all(&greeting(job, rank)).and_then(|()| hear(&stream)) {
            Ok(words) if words == greeting(job, 0) => Ok(stream),
            _ => Err("what listens there is not this job, or has this rank already".to_owned()),
        }
    };
    loop {
        let mut cause = String::new();
        for address in addresses {
            match attempt(address) {
                Ok(stream) => return Ok(stream),
                Err(why) => cause = format!("{address} ({why})"),
            }
        }
        if Instant::now() > deadline {
            return Err(format!("process {rank} could not join process 0 at {cause} within --ddp-timeout"));
        }
        thread::sleep(5 * POLL);
    }
}

impl Rendezvous {
    /// Returns when this process has met process 0, which listens only at `place`, and only until all have come.
    pub fn meet(
        place: (String, u16),
        job: &str,
        [rank, size]: [usize; 2],
        patience: Duration,
    ) -> Result<Self, String> {
        let ((host, port), deadline) = (&place, Instant::now() + patience);
        let addresses: Vec<_> = (place.to_socket_addrs())
            .map_err(|error| {
                format!("the address of process 0, {host}, is unknown ({error}); set MASTER_ADDR")
            })?
            .collect();
        let streams = if rank == 0 {
            let listener = TcpListener::bind(&addresses[..]).map_err(|error| {
                format!(
                    "process 0 cannot listen at {host}:{port} ({error}); MASTER_ADDR must be its own machine, and \
                     TEMPER_PORT chooses another port"
                )
            })?;
            admit(listener, job, size, deadline)?
        } else {
            vec![call(&addresses, job, rank, deadline)?]
        };
        let readers =
            streams.iter().map(|it| it.set_write_timeout(Some(patience)).and_then(|()| it.try_clone()));
        let readers = readers.collect::<io::Result<Vec<_>>>().map_err(|error| error.to_string())?;
        let (sender, frames) = mpsc::channel();
        let link = Self {
            rank,
            size,
            streams: Arc::new(streams.into()),
            frames: frames.into(),
            has_lost: Arc::default(),
        };
        (usize::from(rank == 0)..)
            .zip(readers)
            .for_each(|(peer, stream)| link.listen(peer, stream, sender.clone()));
        Ok(link)
    }

    /// Reads on a thread of its own, so that a death is known at once, whatever this process is waiting for.
    fn listen(&self, peer: usize, stream: TcpStream, frames: Sender<(usize, Frame)>) {
        let (streams, has_lost) = (self.streams.clone(), self.has_lost.clone());
        let died = move |_| Err(format!("process {peer} died, or its connection was cut"));
        thread::spawn(move || {
            let cause = loop {
                match receive(&stream).unwrap_or_else(died) {
                    Ok(message) => drop(frames.send((peer, Ok(message)))),
                    Err(cause) => break cause,
                }
            };
            has_lost.store(true, Ordering::Relaxed);
            drop(frames.send((peer, Err(cause.clone()))));
            if peer > 0 {
                lock(&streams).iter().for_each(|stream| send(stream, Err(&cause)));
            }
        });
    }

    fn collect(&self, own: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>, String> {
        let (mut all, frames) = (vec![None; self.size], lock(&self.frames));
        all[0] = Some(own.to_vec());
        for _ in 1..self.size {
            let absent = |_| stalled(&Vec::from_iter((0..self.size).filter(|rank| all[*rank].is_none())));
            let (peer, frame) = frames.recv_timeout(deadline - Instant::now()).map_err(absent)?;
            all[peer] = Some(frame?);
        }
        Ok(all.into_iter().flatten().collect())
    }
}

impl Link for Rendezvous {
    fn exchange(&self, own: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, String> {
        if self.rank > 0 {
            send(&lock(&self.streams)[0], Ok(own));
            // Process 0 knows who is late, so it gets the time to say so.
            let (frames, deadline) = (lock(&self.frames), Instant::now() + 2 * patience + GRACE);
            let next = |_| frames.recv_timeout(deadline - Instant::now()).map_err(|_| stalled(&[0]))?.1;
            return (0..self.size).map(next).collect();
        }
        let all = self.collect(own, Instant::now() + patience);
        // Under one lock, so that the end of a process that has its answer comes after the others' answers.
        for stream in lock(&self.streams).iter() {
            match &all {
                Ok(all) => all.iter().for_each(|message| send(stream, Ok(message))),
                Err(cause) => send(stream, Err(cause)),
            }
        }
        all
    }

    fn has_lost(&self) -> bool {
        self.has_lost.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn free_place() -> (String, u16) {
        ("127.0.0.1".into(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port())
    }

    fn together<T: Send>(ranks: &[usize], work: impl Fn(usize) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(move || work(*rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn three() -> Vec<Rendezvous> {
        let place = free_place();
        together(&[0, 1, 2], |rank| Rendezvous::meet(place.clone(), "job", [rank, 3], LONG).unwrap())
    }

    #[test]
    fn all_get_every_message_and_a_late_process_is_named() {
        let links = three();
        let all = together(&[0, 1, 2], |rank| links[rank].exchange(&vec![7; rank], LONG).unwrap());
        assert_eq!(all, vec![vec![vec![], vec![7], vec![7, 7]]; 3]);
        let ends = together(&[0, 2], |rank| links[rank].exchange(&[], Duration::from_secs(1)).unwrap_err());
        assert!(ends.iter().all(|cause| cause.starts_with("process 1 stalled")), "{ends:?}");
    }

    #[test]
    fn a_death_reaches_all_the_others() {
        let links = three();
        lock(&links[2].streams)[0].shutdown(Shutdown::Write).unwrap();
        let ends = together(&[0, 1], |rank| links[rank].exchange(&[], LONG).unwrap_err());
        assert!(ends.iter().all(|cause| cause.starts_with("process 2 died")), "{ends:?}");
        assert!(links[0].has_lost() && links[1].has_lost());
    }

    #[test]
    fn another_job_is_turned_away_and_takes_no_place() {
        let place = free_place();
        let meet = |job, rank, patience| Rendezvous::meet(place.clone(), job, [rank, 2], patience).map(drop);
        let ends = together(&[0, 1], |rank| {
            if rank == 1 {
                let _silent = std::iter::repeat_with(|| TcpStream::connect(&place)).flatten().next();
                assert!(meet("theirs", 1, Duration::ZERO).unwrap_err().contains("not this job"));
            }
            meet("ours", rank, LONG)
        });
        assert_eq!(ends, [Ok(()), Ok(())]);
    }
}
