//! Who may call the server.

use std::fmt;
use std::net::IpAddr;

use engine::{Error, Result};
use subtle::ConstantTimeEq;
use ureq_proto::http::uri::Authority;
use ureq_proto::http::{HeaderMap, HeaderValue, StatusCode, header};

use crate::refusal::Refusal;

/// A secret that clients send as a bearer token. Nothing prints it.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    /// The variable that [`from_env`](Self::from_env) reads.
    pub const VARIABLE: &str = "TEMPER_API_KEY";

    /// Refuses a key that no header could carry.
    pub fn new(key: &str) -> Result<Self> {
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            let cause = format!("the API key in {} must be printable ASCII with no spaces", Self::VARIABLE);
            return Err(Error::Setting(cause));
        }
        Ok(Self(key.into()))
    }

    /// The key in the environment, unless that is unset or empty.
    pub fn from_env() -> Result<Option<Self>> {
        let key = std::env::var_os(Self::VARIABLE).filter(|key| !key.is_empty());
        key.map(|key| Self::new(key.to_string_lossy().trim())).transpose()
    }

    fn is_in(&self, authorization: &HeaderValue) -> bool {
        let parts = authorization.to_str().ok().and_then(|text| text.split_once(' '));
        parts.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && token.trim().as_bytes().ct_eq(self.0.as_bytes()).into()
        })
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

/// Refuses web pages, and anyone without the key if there is one.
pub(crate) fn check(headers: &HeaderMap, key: Option<&ApiKey>) -> Result<(), Refusal> {
    // The server has no pages, so every origin is foreign. Browsers name it in each POST.
    let is_fetched = headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if headers.contains_key(header::ORIGIN) || is_fetched {
        let message = "web pages may not call this server; call it from a program";
        return Err(Refusal::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
    }
    match key {
        Some(key) if headers.get(header::AUTHORIZATION).is_some_and(|sent| key.is_in(sent)) => Ok(()),
        Some(_) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
        }
        None if headers.get(header::HOST).is_some_and(names_loopback) => Ok(()),
        // A page can have its own domain resolve to loopback, but cannot hide that name.
        None => {
            let message = format!(
                "the Host header must be localhost or a loopback address, unless the server has a key in {}",
                ApiKey::VARIABLE
            );
            Err(Refusal::new(StatusCode::FORBIDDEN, "host_not_allowed", message))
        }
    }
}

fn names_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
