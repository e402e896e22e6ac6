//! The listener, and the threads.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope};
use std::time::Duration;

use engine::{Engine, Error, Result};

use crate::api::{self, Limits};
use crate::batch::{self, Batch, Event};
use crate::lifecycle::{Lifecycle, TICK};
use crate::routes::Routes;
use crate::{Model, ServerOptions};

/// The longest sequence, for a model whose config does not say.
const DEFAULT_CONTEXT: usize = 4096;

/// A server that has its port. Clients that connect wait until it [runs](Self::run).
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: ServerOptions,
}

impl Server {
    /// Checks `options` and takes the port, which is quick, so that a fault shows before a model is loaded.
    pub fn bind(options: &ServerOptions) -> Result<Self> {
        options.validate()?;
        let wanted = SocketAddr::new(options.host, options.port);
        let bound = TcpListener::bind(wanted).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(|error| {
            let option = if error.kind() == std::io::ErrorKind::AddrNotAvailable { "host" } else { "port" };
            Error::Option { option, cause: format!("cannot listen on {wanted}: {error}; choose another") }
        })?;
        Ok(Self { listener, address, options: options.clone() })
    }

    /// Answers for `models` until `stop` is set or the device fails. A request that names none gets the first.
    pub fn run(
        self,
        engine: &Engine,
        models: &[Model],
        stop: &AtomicBool,
        mut on_event: impl FnMut(Event),
    ) -> Result<()> {
        let options = &self.options;
        let context = options.max_length.or(engine.config().context).unwrap_or(DEFAULT_CONTEXT);
        let context = context.min(engine.config().longest_generation().unwrap_or(usize::MAX));
        let scheduler = engine.scheduler(options.cache_memory, context)?;
        let limits = Limits {
            length: context.min(scheduler.cache_tokens()),
            answer_length: options.max_completion_length,
            cache_tokens: scheduler.cache_tokens(),
            completions: scheduler.most_completions(),
            vocabulary: models.iter().map(|model| engine.vocabulary(model.adapter)).max().unwrap_or(0),
        };
        on_event(Event::Notice(format!(
            "the KV cache holds {} tokens, and a prompt and its answer may have {}",
            limits.cache_tokens, limits.length
        )));

        let ((batch, orders), lifecycle) = (Batch::new(), &Lifecycle::new(options.max_requests));
        let (key, started, reading) = (options.api_key.as_ref(), api::now(), Mutex::new(()));
        let routes = &Routes { models, limits, key, batch, lifecycle, started, reading };
        thread::scope(|scope| {
            let _closer = Closer { lifecycle, address: self.address };
            scope.spawn(move || accept(&self.listener, routes, scope));
            on_event(Event::Listening(self.address));
            batch::run(scheduler, orders, (lifecycle, stop), &mut on_event)
        })
    }
}

/// Gives each connection a thread, until the server is closing.
fn accept<'scope>(listener: &TcpListener, routes: &'scope Routes<'_>, scope: &'scope Scope<'scope, '_>) {
    let lifecycle = routes.lifecycle;
    while !lifecycle.is_closing() {
        // Without a place, a file or a thread to spare, clients wait in the system's queue.
        let started = listener.accept().ok().and_then(|(stream, _)| {
            let mut place = lifecycle.connections.take();
            while place.is_none() && !lifecycle.is_closing() {
                thread::sleep(TICK / 10);
                place = lifecycle.connections.take();
            }
            let converse = move || {
                routes.converse(stream);
                drop(place);
            };
            thread::Builder::new().spawn_scoped(scope, converse).ok()
        });
        if started.is_none() {
            thread::sleep(TICK / 10);
        }
    }
}

/// Ends the other threads, however the device's own has ended.
struct Closer<'a> {
    lifecycle: &'a Lifecycle,
    address: SocketAddr,
}

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        self.lifecycle.closing.store(true, Ordering::SeqCst);
        self.lifecycle.closed.store(true, Ordering::SeqCst);
        // Only a connection wakes the thread that accepts them.
        let own = match self.address.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        drop(TcpStream::connect_timeout(&SocketAddr::new(own, self.address.port()), Duration::from_secs(1)));
    }
}
