//! Where the server listens, and its limits.

use std::net::{IpAddr, Ipv4Addr};

use clap::Args;
use engine::option_checks::{require, require_count};
use engine::{Error, Result};

use crate::ApiKey;

const MOST_REQUESTS: usize = 4096;
const DEFAULT: ServerOptions = ServerOptions {
    host: IpAddr::V4(Ipv4Addr::LOCALHOST),
    port: 8000,
    max_length: None,
    max_completion_length: 2048,
    max_requests: 512,
    cache_memory: None,
    api_key: None,
};

/// Where the server listens, and its limits.
#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, next_help_heading = "Server")]
#[non_exhaustive]
pub struct ServerOptions {
    /// The IP address to listen on. Any but loopback needs an API key in the variable TEMPER_API_KEY
    #[arg(long, value_name = "ADDRESS", default_value_t = DEFAULT.host, value_parser = host)]
    pub host: IpAddr,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = DEFAULT.port)]
    pub port: u16,

    /// The most tokens in a prompt and one completion [default: the model's context, if the KV cache holds it]
    #[arg(long, alias = "max-model-len", value_name = "TOKENS")]
    pub max_length: Option<usize>,

    /// The most tokens in a chat's answer, where the request does not say
    #[arg(long, alias = "max-new-tokens", value_name = "TOKENS", default_value_t = DEFAULT.max_completion_length)]
    pub max_completion_length: usize,

    /// The most requests that run or wait at one time; more get status 429
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT.max_requests)]
    pub max_requests: usize,

    /// The most memory for the KV cache; requests wait their turn beyond it [default: what a GPU has free, less a
    /// pass's activations; on the CPU a quarter of what is free]
    #[arg(long, value_name = "MIB")]
    pub cache_memory: Option<usize>,

    /// What clients must send as a bearer token. No flag sets it, since other users can read a command line.
    #[arg(skip)]
    pub api_key: Option<ApiKey>,
}

fn host(text: &str) -> Result<IpAddr, &'static str> {
    match text {
        "localhost" => Ok(DEFAULT.host),
        _ => text.parse().map_err(|_| "give an IP address, such as 127.0.0.1 or 0.0.0.0"),
    }
}

impl Default for ServerOptions {
    fn default() -> Self {
        DEFAULT
    }
}

impl ServerOptions {
    /// Refuses values that make no sense, and an open address with no key.
    pub fn validate(&self) -> Result<()> {
        let counts = [
            ("max-length", self.max_length),
            ("max-completion-length", Some(self.max_completion_length)),
            ("cache-memory", self.cache_memory),
        ];
        counts.into_iter().try_for_each(|(option, count)| require_count(option, count.unwrap_or(1)))?;
        let (requests, allowed) = (self.max_requests, format!("from 1 to {MOST_REQUESTS}"));
        require((1..=MOST_REQUESTS).contains(&requests), "max-requests", requests, &allowed)?;
        if !self.host.is_loopback() && self.api_key.is_none() {
            let (host, variable) = (self.host, ApiKey::VARIABLE);
            let cause = format!("other machines can reach {host}; put an API key in {variable}");
            return Err(Error::Option { option: "host", cause });
        }
        Ok(())
    }
}
