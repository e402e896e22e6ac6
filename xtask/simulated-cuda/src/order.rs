//! Which work is known to come before which. All work is done at once, so this is what finds a missing wait.
//!
//! Streams, events and the host each have a vector clock.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Fault;

/// A range of the card's memory, or of pinned memory.
#[derive(Clone)]
pub struct Use {
    pub range: Range<u64>,
    pub writes: bool,
}

impl Use {
    pub fn new(address: u64, count: usize, writes: bool) -> Self {
        Self { range: address..address + count as u64, writes }
    }

    pub fn count(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.range.start < other.range.end && other.range.start < self.range.end
    }
}

/// One piece of work: its stream, and its place there, counted from one.
#[derive(Clone, Copy)]
pub struct Ticket {
    stream: usize,
    place: u64,
}

/// For each stream, how much of its work is known to be done.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn covers(&self, ticket: Ticket) -> bool {
        self.0.get(ticket.stream).is_some_and(|done| *done >= ticket.place)
    }

    /// Whether that told it anything new.
    fn join(&mut self, other: &Self) -> bool {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        let pairs = self.0.iter_mut().zip(&other.0).filter(|(own, other)| **own < **other);
        pairs.map(|(own, other)| *own = *other).count() > 0
    }
}

struct Work {
    ticket: Ticket,
    name: String,
    uses: Vec<Use>,
}

#[derive(Default)]
struct Stream {
    clock: Clock,
    /// What the host does not yet know to be done.
    pending: VecDeque<Work>,
    has_kernels: bool,
}

pub struct Order {
    /// The first is the default stream, which here orders nothing, as if all others were non-blocking.
    streams: Vec<Stream>,
    host: Clock,
}

impl Default for Order {
    fn default() -> Self {
        Self { streams: vec![Stream::default()], host: Clock::default() }
    }
}

impl Order {
    pub fn create_stream(&mut self) -> usize {
        self.streams.push(Stream::default());
        self.streams.len() - 1
    }

    pub fn host(&self) -> &Clock {
        &self.host
    }

    /// What is done once all that `stream` now holds is.
    pub fn end_of(&self, stream: usize) -> Option<Clock> {
        Some(self.streams.get(stream)?.clock.clone())
    }

    pub fn end_of_all(&self) -> Clock {
        let mut end = Clock::default();
        self.streams.iter().for_each(|stream| _ = end.join(&stream.clock));
        end
    }

    pub fn stream_waits(&mut self, stream: usize, clock: &Clock) {
        self.streams[stream].clock.join(clock);
    }

    /// Whether the host had anything to wait for.
    pub fn host_waits(&mut self, clock: &Clock) -> bool {
        let news = self.host.join(clock);
        for Stream { pending, .. } in &mut self.streams {
            pending.drain(..pending.partition_point(|work| self.host.covers(work.ticket)));
        }
        news
    }

    pub fn host_knows(&self, clock: &Clock) -> bool {
        !self.host.clone().join(clock)
    }

    /// Whether the host has seen all work end, but for that of streams that only copy.
    pub fn is_idle(&self) -> bool {
        self.streams.iter().all(|stream| !stream.has_kernels || stream.pending.is_empty())
    }

    pub fn submit(&mut self, stream: usize, name: &str, uses: Vec<Use>) -> Result<Ticket, Fault> {
        self.check(&self.streams[stream].clock, &uses)
            .map_err(|conflict| format!("{name} on stream {stream} {conflict}"))?;
        let Stream { clock, pending, .. } = &mut self.streams[stream];
        clock.0.resize(clock.0.len().max(stream + 1), 0);
        clock.0[stream] += 1;
        let ticket = Ticket { stream, place: clock.0[stream] };
        pending.push_back(Work { ticket, name: name.into(), uses });
        Ok(ticket)
    }

    pub fn submit_kernel(&mut self, stream: usize, name: &str, uses: Vec<Use>) -> Result<(), Fault> {
        self.streams[stream].has_kernels = true;
        self.submit(stream, name, uses).map(drop)
    }

    /// A free that belongs to no stream.
    pub fn host_frees(&self, address: u64, count: usize) -> Result<(), Fault> {
        let uses = [Use::new(address, count, true)];
        self.check(&self.host, &uses).map_err(|conflict| format!("a free by the host {conflict}"))
    }

    fn check(&self, clock: &Clock, uses: &[Use]) -> Result<(), Fault> {
        let unordered = self
            .streams
            .iter()
            .flat_map(|stream| stream.pending.iter().rev().take_while(|work| !clock.covers(work.ticket)));
        for Work { ticket, name, uses: theirs } in unordered {
            for their in theirs {
                if let Some(own) = uses.iter().find(|own| (own.writes || their.writes) && own.overlaps(their))
                {
                    let (address, stream) = (own.range.start.max(their.range.start), ticket.stream);
                    return Err(format!(
                        "uses {address:#x}, as {name} on stream {stream} does, and nothing orders them"
                    ));
                }
            }
        }
        Ok(())
    }
}
