//! An HTTP server on loopback, which can also break the protocol as real servers and networks do.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

/// A request as it arrived.
#[derive(Clone, Debug)]
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    /// As many bytes as `content-length` gives.
    pub body: Vec<u8>,
}

impl Request {
    /// Such as `GET`.
    pub fn method(&self) -> &str {
        self.head.split(' ').next().unwrap_or_default()
    }

    /// The path, with its query.
    pub fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap_or_default()
    }

    /// The first header of this name, in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    fn read(stream: &TcpStream) -> io::Result<Self> {
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut request = Self { head, body: Vec::new() };
        let length = request.header("content-length").map_or(Ok(0), str::parse).map_err(io::Error::other)?;
        request.body.resize(length, 0);
        reader.read_exact(&mut request.body).map(|()| request)
    }
}

/// What the server sends before it closes the connection.
#[derive(Clone, Debug)]
pub struct Response {
    head: String,
    body: Vec<u8>,
    stalls: bool,
}

impl Response {
    /// A whole response. `headers` has one header on each line.
    pub fn new(status: u16, headers: &str, body: impl Into<Vec<u8>>) -> Self {
        let (body, headers) = (body.into(), headers.lines().flat_map(|line| [line, "\r\n"]));
        let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n", body.len());
        Self { head: head + &headers.collect::<String>() + "\r\n", body, stalls: false }
    }

    /// These bytes alone, which need not be HTTP.
    pub fn raw(bytes: impl Into<Vec<u8>>) -> Self {
        Self { head: String::new(), body: bytes.into(), stalls: false }
    }

    /// Sends only the first `bytes` of the body that the headers announce.
    pub fn cut_after(mut self, bytes: usize) -> Self {
        self.body.truncate(bytes);
        self
    }

    /// Then keeps the connection open and silent, until the client closes it.
    pub fn then_stall(self) -> Self {
        Self { stalls: true, ..self }
    }

    fn send(self, mut stream: &TcpStream) -> io::Result<()> {
        stream.write_all(&[self.head.into_bytes(), self.body].concat())?;
        if self.stalls {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

/// Answers each request on a thread of its own until the process ends, and returns the server's address.
pub fn serve(answer: impl Fn(Request) -> Response + Send + Sync + 'static) -> io::Result<SocketAddr> {
    let (listener, answer) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Arc::new(answer));
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = Arc::clone(&answer);
            // An error is dropped: a client may hang up at any time.
            thread::spawn(move || answer(Request::read(&stream)?).send(&stream));
        }
    });
    Ok(address)
}
