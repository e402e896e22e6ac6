//! A connection on which nothing waits for ever.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use crate::lifecycle::{Lifecycle, TICK};

/// Longer than clients keep an unused connection, so that they close it first.
const IDLE_TIME: Duration = Duration::from_secs(75);
/// How long a client may read nothing of a reply.
const STALL_TIME: Duration = Duration::from_secs(30);
/// How long a refused client may go on sending.
const LINGER_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Socket<'a> {
    stream: TcpStream,
    lifecycle: &'a Lifecycle,
    /// What has been read and not yet used.
    pub(super) input: Vec<u8>,
}

fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}

impl<'a> Socket<'a> {
    pub fn new(stream: TcpStream, lifecycle: &'a Lifecycle) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(TICK))?;
        Ok(Self { stream, lifecycle, input: Vec::new() })
    }

    /// Waits for a request's first bytes. An idle connection gives way when others need its place.
    pub(super) fn await_request(&mut self) -> io::Result<()> {
        let (lifecycle, deadline) = (self.lifecycle, Instant::now() + IDLE_TIME);
        let is_crowded = || lifecycle.connections.taken() == lifecycle.connections.limit;
        while self.input.is_empty() && !self.read_some()? {
            if lifecycle.is_closing() || is_crowded() || Instant::now() > deadline {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }

    /// Adds to the input.
    pub(super) fn fill(&mut self, deadline: Instant) -> io::Result<()> {
        while !self.lifecycle.is_closed() && Instant::now() < deadline {
            if self.read_some()? {
                return Ok(());
            }
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn read_some(&mut self) -> io::Result<bool> {
        let mut buffer = [0; 16 << 10];
        match self.stream.read(&mut buffer) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                self.input.extend(&buffer[..count]);
                Ok(true)
            }
            Err(error) if is_pause(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub(super) fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let mut since = Instant::now();
        while !bytes.is_empty() {
            match self.stream.write(bytes) {
                Ok(count) => (bytes, since) = (&bytes[count..], Instant::now()),
                Err(error) if is_pause(&error) && since.elapsed() < STALL_TIME => {}
                Err(error) => return Err(error),
            }
            if !bytes.is_empty() && self.lifecycle.is_closed() {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }

    /// Fails if the client has closed the connection. It does not wait.
    pub(super) fn check_present(&self) -> io::Result<()> {
        self.stream.set_nonblocking(true)?;
        let peeked = self.stream.peek(&mut [0]);
        self.stream.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if !is_pause(&error) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.lifecycle.is_closing()
    }

    /// Closing with input unread would reset the connection, and the client might never see its reply.
    pub fn close(mut self) {
        let deadline = Instant::now() + LINGER_TIME;
        if self.stream.shutdown(Shutdown::Write).is_ok() {
            while self.fill(deadline).is_ok() {
                self.input.clear();
            }
        }
    }
}
