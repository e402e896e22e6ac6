//! The device's thread, which steps the one batch, and the connections' way to it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use engine::{Progress, Request, Result, Scheduler};

use crate::lifecycle::{Lifecycle, TICK};
use crate::refusal::Refusal;

/// How long requests may go on after a signal. Docker kills a process after 10 s.
const GRACE_TIME: Duration = Duration::from_secs(8);

/// What a server has to say.
#[derive(Debug, Clone)]
pub enum Event {
    /// It is ready.
    Listening(SocketAddr),
    /// A line for its log. None holds a prompt, an answer or a header.
    Notice(String),
}

/// The index of one of a ticket's prompts, and what that gained.
type News = Result<(usize, Progress), Refusal>;

pub(crate) enum Order {
    Submit { id: u64, prompt: usize, request: Request, news: Sender<News> },
    End { id: u64, completion: usize },
    Cancel { id: u64 },
    Log(String),
}

/// The connections' end of the batch.
pub(crate) struct Batch {
    orders: Sender<Order>,
    next_id: AtomicU64,
}

/// One HTTP request's prompts, which leave the batch when this is dropped.
pub(crate) struct Ticket<'a> {
    batch: &'a Batch,
    ids: Range<u64>,
    news: Receiver<News>,
}

impl Batch {
    pub fn new() -> (Self, Receiver<Order>) {
        let (orders, receiver) = mpsc::channel();
        (Self { orders, next_id: 0.into() }, receiver)
    }

    pub fn submit(&self, requests: &[Request]) -> Ticket<'_> {
        let (count, (sender, news)) = (requests.len() as u64, mpsc::channel());
        let first = self.next_id.fetch_add(count, SeqCst);
        for (prompt, request) in requests.iter().cloned().enumerate() {
            self.send(Order::Submit { id: first + prompt as u64, prompt, request, news: sender.clone() });
        }
        Ticket { batch: self, ids: first..first + count, news }
    }

    pub fn log(&self, line: String) {
        self.send(Order::Log(line));
    }

    /// Once the device's thread has stopped, each ticket finds that out from its own channel.
    fn send(&self, order: Order) {
        drop(self.orders.send(order));
    }
}

impl Ticket<'_> {
    /// `None` if nothing came for a [`TICK`].
    pub fn next(&self) -> Result<Option<(usize, Progress)>, Refusal> {
        match self.news.recv_timeout(TICK) {
            Ok(news) => news.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Refusal::shutting_down()),
        }
    }

    pub fn end(&self, prompt: usize, completion: usize) {
        self.batch.send(Order::End { id: self.ids.start + prompt as u64, completion });
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.ids.clone().for_each(|id| self.batch.send(Order::Cancel { id }));
    }
}

/// Steps the batch until `stop` is set and the requests under way have finished or had their time.
///
/// After a device's fault its memory holds anything, so each request is told of it and it is returned.
pub(crate) fn run(
    mut scheduler: Scheduler<'_>,
    orders: Receiver<Order>,
    (lifecycle, stop): (&Lifecycle, &AtomicBool),
    on_event: &mut dyn FnMut(Event),
) -> Result<()> {
    let (mut listeners, mut deadline) = (HashMap::<u64, (usize, Sender<News>)>::new(), None);
    loop {
        if deadline.is_none() && stop.load(SeqCst) {
            lifecycle.closing.store(true, SeqCst);
            deadline = Some(Instant::now() + GRACE_TIME);
            let (count, seconds) = (lifecycle.requests.taken(), GRACE_TIME.as_secs());
            on_event(Event::Notice(format!("stopping; {count} request(s) have {seconds} s to finish")));
        }
        let is_over = deadline.is_some_and(|end| lifecycle.requests.taken() == 0 || Instant::now() > end);
        let first = (scheduler.is_idle() && !is_over).then(|| orders.recv_timeout(TICK).ok()).flatten();
        for order in first.into_iter().chain(orders.try_iter()) {
            match order {
                Order::Submit { id, prompt, request, news } => match scheduler.submit(id, request) {
                    Ok(()) => drop(listeners.insert(id, (prompt, news))),
                    // Another of the models has this token.
                    Err(error @ engine::Error::UnknownToken { .. }) => {
                        drop(news.send(Err(Refusal::invalid("prompt", error))))
                    }
                    Err(error) => drop(news.send(Err(Refusal::internal(error)))),
                },
                Order::End { id, completion } => scheduler.end(id, completion),
                Order::Cancel { id } => {
                    scheduler.cancel(id);
                    listeners.remove(&id);
                }
                Order::Log(line) => on_event(Event::Notice(line)),
            }
        }
        if is_over {
            return Ok(());
        }
        let gains = scheduler.step().inspect_err(|fault| {
            lifecycle.closing.store(true, SeqCst);
            let refusal = Refusal::internal(format!("the server is stopping, since {fault}"));
            listeners.values().for_each(|(_, news)| drop(news.send(Err(refusal.clone()))));
        })?;
        for (id, progress) in gains {
            // A client that has left has a cancellation on its way.
            drop(listeners.get(&id).map(|(prompt, news)| news.send(Ok((*prompt, progress)))));
        }
    }
}
