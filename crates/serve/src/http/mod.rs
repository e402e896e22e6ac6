//! HTTP/1.1. `ureq-proto` parses and frames it, and this moves its bytes, within limits of size and time.

mod socket;

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use ureq_proto::http::{Request, Response, StatusCode, header};
use ureq_proto::server::state::{RecvBody, SendBody};
use ureq_proto::server::{RecvRequestResult, Reply, SendResponseResult};

use crate::refusal::Refusal;
pub(crate) use socket::Socket;

const HEAD_BYTES: usize = 32 << 10;
const BODY_BYTES: usize = 4 << 20;
/// How long a whole request may take to arrive.
const ARRIVAL_TIME: Duration = Duration::from_secs(30);
/// Stands for a request that could not be read, so that it can be answered.
const UNREAD: &[u8] = b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n";

/// A request whose head has come, and whose reply has not begun.
pub(crate) struct Exchange<'a, 'b> {
    /// Or why it could not be read.
    pub head: Result<Request<()>, Refusal>,
    socket: &'a mut Socket<'b>,
    /// `None` only while a method moves it on.
    state: Option<RecvRequestResult>,
    deadline: Instant,
}

fn malformed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(
        StatusCode::BAD_REQUEST,
        "invalid_http",
        format!("the request is not valid HTTP/1.1: {cause}"),
    )
}

fn unfinished(error: io::Error) -> Refusal {
    if error.kind() != ErrorKind::TimedOut {
        return malformed("it ends early");
    }
    let message = format!("a request must arrive within {} s", ARRIVAL_TIME.as_secs());
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}

/// The head at the start of `input` and its length, if all of it is there.
fn parse_head(input: &[u8]) -> Result<Option<(usize, Request<()>, RecvRequestResult)>, ureq_proto::Error> {
    let mut reply = Reply::new()?;
    // Or the body of a GET would be taken for the next request.
    reply.force_recv_body();
    let (length, head) = reply.try_request(input)?;
    Ok(head.zip(reply.proceed()).map(|(head, state)| (length, head, state)))
}

impl<'a, 'b> Exchange<'a, 'b> {
    /// Waits for the next request. An error means that none came.
    pub fn receive(socket: &'a mut Socket<'b>) -> io::Result<Self> {
        socket.await_request()?;
        let deadline = Instant::now() + ARRIVAL_TIME;
        let mut read_head = || loop {
            let input = &socket.input[..socket.input.len().min(HEAD_BYTES)];
            // The parser's own message may quote a header.
            let parsed = parse_head(input).map_err(|_| malformed("its head cannot be read"))?;
            if let Some((length, head, state)) = parsed {
                socket.input.drain(..length);
                return Ok((head, state));
            } else if input.len() == HEAD_BYTES {
                let message = format!("a request's headers may have at most {} KiB", HEAD_BYTES >> 10);
                return Err(Refusal::new(
                    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                    "headers_too_large",
                    message,
                ));
            }
            socket.fill(deadline).map_err(unfinished)?;
        };
        let (head, state) = match read_head() {
            Ok((head, state)) => (Ok(head), Some(state)),
            Err(refusal) => {
                (Err(refusal), parse_head(UNREAD).map_err(io::Error::other)?.map(|parsed| parsed.2))
            }
        };
        Ok(Self { head, socket, state, deadline })
    }

    /// Reads the whole body.
    pub fn body(&mut self) -> Result<Vec<u8>, Refusal> {
        let declared = self.head.iter().filter_map(|head| head.headers().get(header::CONTENT_LENGTH));
        check_size(declared.filter_map(|length| length.to_str().ok()?.parse().ok()).max().unwrap_or(0))?;
        let (mut reader, interim) = match self.state.take() {
            Some(RecvRequestResult::RecvBody(reader)) => (reader, Vec::new()),
            Some(RecvRequestResult::Send100(reply)) => {
                let mut interim = [0; 64];
                let (length, reader) = reply.accept(&mut interim).map_err(Refusal::internal)?;
                (reader, interim[..length].to_vec())
            }
            bodiless => {
                self.state = bodiless;
                return Ok(Vec::new());
            }
        };
        let body = self.socket.send(&interim).map_err(unfinished).and_then(|()| self.read_body(&mut reader));
        self.state = Some(RecvRequestResult::RecvBody(reader));
        body
    }

    fn read_body(&mut self, reader: &mut Reply<RecvBody>) -> Result<Vec<u8>, Refusal> {
        let (mut body, mut piece) = (Vec::new(), [0; 16 << 10]);
        while !reader.is_ended() {
            let (used, length) = reader.read(&self.socket.input, &mut piece).map_err(malformed)?;
            self.socket.input.drain(..used);
            body.extend(&piece[..length]);
            check_size(body.len() + self.socket.input.len().saturating_sub(HEAD_BYTES))?;
            if used == 0 {
                self.socket.fill(self.deadline).map_err(unfinished)?;
            }
        }
        Ok(body)
    }

    /// Fails if the client has left.
    pub fn check_present(&self) -> io::Result<()> {
        self.socket.check_present()
    }

    /// Replies with JSON. Returns whether the connection can take another request.
    pub fn respond(self, status: StatusCode, json: &[u8]) -> io::Result<bool> {
        let mut body = self.begin(status, "application/json", Some(json.len()))?;
        body.write(json)?;
        body.finish()
    }

    /// Begins a reply of server-sent events.
    pub fn stream(self) -> io::Result<Body<'a, 'b>> {
        let mut body = self.begin(StatusCode::OK, "text/event-stream", None)?;
        body.write(&[])?;
        Ok(body)
    }

    fn begin(self, status: StatusCode, kind: &str, length: Option<usize>) -> io::Result<Body<'a, 'b>> {
        let (reply, is_read) = match self.state.ok_or(ErrorKind::InvalidData)? {
            RecvRequestResult::Send100(reply) => (reply.reject(), false),
            RecvRequestResult::RecvBody(reader) => {
                let is_read = reader.is_ended();
                (reader.abandon(), is_read)
            }
            RecvRequestResult::ProvideResponse(reply) => (reply, true),
        };
        let mut head = Response::builder().status(status).header(header::CONTENT_TYPE, kind);
        head = match length {
            Some(length) => head.header(header::CONTENT_LENGTH, length),
            None => {
                head.header(header::TRANSFER_ENCODING, "chunked").header(header::CACHE_CONTROL, "no-cache")
            }
        };
        let is_last = !is_read || self.head.is_err() || self.socket.is_closing();
        for (is_needed, name, value) in [
            (is_last, header::CONNECTION, "close"),
            (status == StatusCode::UNAUTHORIZED, header::WWW_AUTHENTICATE, "Bearer"),
            (status == StatusCode::TOO_MANY_REQUESTS, header::RETRY_AFTER, "1"),
        ] {
            head = if is_needed { head.header(name, value) } else { head };
        }
        let mut reply = reply.provide(head.body(()).map_err(io::Error::other)?).map_err(io::Error::other)?;
        let (mut output, mut piece) = (Vec::new(), [0; 1024]);
        while !reply.is_finished() {
            let length = reply.write(&mut piece).map_err(io::Error::other)?;
            output.extend(&piece[..length]);
        }
        let writer = match reply.proceed() {
            SendResponseResult::SendBody(writer) => Some(writer),
            SendResponseResult::Cleanup(_) => None,
        };
        Ok(Body { socket: self.socket, writer, output })
    }
}

fn check_size(bytes: usize) -> Result<(), Refusal> {
    let message = || format!("a request's body may have at most {} MiB", BODY_BYTES >> 20);
    let refusal = || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message());
    (bytes <= BODY_BYTES).then_some(()).ok_or_else(refusal)
}

/// A reply's body.
pub(crate) struct Body<'a, 'b> {
    socket: &'a mut Socket<'b>,
    /// The reply to HEAD has none.
    writer: Option<Reply<SendBody>>,
    /// What is framed and not yet sent, which at first is the head.
    output: Vec<u8>,
}

impl Body<'_, '_> {
    /// Sends `bytes` at once.
    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            if !bytes.is_empty() {
                bytes = &bytes[self.frame(bytes)?..];
            }
            self.flush()?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    /// Returns how many of `bytes` it took. None at all end the body.
    fn frame(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (Some(writer), mut piece) = (&mut self.writer, [0; 16 << 10]) else { return Ok(bytes.len()) };
        let (used, length) = writer.write(bytes, &mut piece).map_err(io::Error::other)?;
        self.output.extend(&piece[..length]);
        Ok(used)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.send(&std::mem::take(&mut self.output))
    }

    /// Fails if the client has left.
    pub fn check_present(&self) -> io::Result<()> {
        self.socket.check_present()
    }

    /// Returns whether the connection can take another request.
    pub fn finish(mut self) -> io::Result<bool> {
        if self.writer.as_ref().is_some_and(|writer| !writer.is_finished()) {
            self.frame(&[])?;
            self.flush()?;
        }
        Ok(self
            .writer
            .is_some_and(|writer| writer.is_finished() && !writer.proceed().must_close_connection()))
    }
}
