//! `llama-server` on loopback.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::workspace;

pub const KEY: &str = "a-key-for-loopback";
/// The requests that it answers together.
pub const SLOTS: usize = 8;
const START_LIMIT: Duration = Duration::from_secs(120);
const REPLY_LIMIT: Duration = Duration::from_secs(600);

/// It runs for as long as this lives.
pub struct Server {
    child: Child,
    pub address: SocketAddr,
}

impl Server {
    /// `folder` holds the program, if it is not on the PATH. `options` name the model.
    pub fn start(folder: Option<&Path>, options: &[&Path], log: &Path) -> Result<Self> {
        let program = folder.unwrap_or(Path::new("")).join(workspace::executable("llama-server"));
        let (address, output) =
            (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?, File::create(log)?);
        let child = Command::new(&program)
            .args(options)
            .args(["--host", "127.0.0.1", "--port", &address.port().to_string(), "--api-key", KEY])
            .args(["--parallel", &SLOTS.to_string(), "--ctx-size", &(1024 * SLOTS).to_string()])
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .with_context(|| {
                format!("cannot start {}; install llama.cpp, or give --llama-cpp", program.display())
            })?;
        let (mut server, began) = (Self { child, address }, Instant::now());
        while server.request("GET /health", "").is_err() {
            if server.child.try_wait()?.is_some() || began.elapsed() > START_LIMIT {
                bail!("llama-server did not start:\n{}", String::from_utf8_lossy(&fs::read(log)?));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(server)
    }

    /// `target` is a method and a path.
    pub fn request(&self, target: &str, body: &str) -> Result<Value> {
        let (mut stream, mut reply) = (TcpStream::connect(self.address)?, String::new());
        stream.set_read_timeout(Some(REPLY_LIMIT))?;
        let headers = format!(
            "host: localhost\r\nconnection: close\r\nauthorization: Bearer {KEY}\r\n\
             content-type: application/json\r\ncontent-length: {}",
            body.len()
        );
        stream.write_all(format!("{target} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        stream.read_to_string(&mut reply)?;
        ensure!(reply.starts_with("HTTP/1.1 200"), "llama-server refused {target}:\n{reply}");
        Ok(serde_json::from_str(reply.split_once("\r\n\r\n").context("a reply has no body")?.1)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}
