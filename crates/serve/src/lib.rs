//! OpenAI's `/v1/models`, `/v1/chat/completions` and `/v1/completions` over one [`Engine`](engine::Engine).
//!
//! The thread that calls [`Server::run`] owns the device, and steps one batch that all requests share. Each connection
//! has a thread of its own, which turns a request into tokens and tokens into a reply. So a slow client, a long
//! template or a stop string never holds up the device.

#![forbid(unsafe_code)]

mod access;
mod api;
mod batch;
mod http;
mod lifecycle;
mod model;
mod options;
mod refusal;
mod routes;
mod server;

pub use access::ApiKey;
pub use batch::Event;
pub use model::Model;
pub use options::ServerOptions;
pub use server::Server;
