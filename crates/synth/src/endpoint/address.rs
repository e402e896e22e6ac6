//! An endpoint's URL, which may hold credentials.

use std::convert::Infallible;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use super::Role;
use crate::{Error, Result};

/// The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8080/v1`.
///
/// It is shown and serialised without its user, password and query. Parsing never fails, since a
/// parser's caller may quote what it gave: [`validate`](Self::validate) does.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Address(String);

pub(super) struct Parts {
    /// With neither credentials nor query.
    base: String,
    /// Where chats are posted.
    pub url: String,
    /// `user:password`, decoded.
    pub login: Option<String>,
    /// The password and the query's values, as written and decoded.
    pub secrets: Vec<String>,
    pub is_loopback: bool,
}

impl Address {
    /// Refuses what is not an HTTP or HTTPS URL, without quoting it.
    pub fn validate(&self) -> Result<()> {
        self.parts(Role::TEACHER).map(drop)
    }

    /// Whether what is sent there crosses a network unencrypted.
    pub fn is_exposed(&self) -> bool {
        split(self.0.trim()).is_some_and(|parts| parts.url.starts_with("http:") && !parts.is_loopback)
    }

    pub(super) fn parts(&self, role: Role) -> Result<Parts> {
        let cause = "it must be a URL such as http://127.0.0.1:8080/v1, with any / ? # or @ in its login percent-encoded";
        split(self.0.trim()).ok_or_else(|| Error::option(role.url, cause))
    }
}

fn split(text: &str) -> Option<Parts> {
    let uri: Uri = text.parse().ok()?;
    let (scheme, authority) =
        (uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?, uri.authority()?);
    let (login, place) =
        authority.as_str().rsplit_once('@').map_or((None, authority.as_str()), |(a, b)| (Some(a), b));
    // A stray one means that part of a password would be taken for the host or the path.
    let has_stray = text.matches('@').count() != usize::from(login.is_some()) || text.contains('#');
    let host = authority.host();
    if has_stray || host.is_empty() || place != host && authority.port_u16().is_none() {
        return None;
    }
    let path = uri.path().trim_end_matches('/');
    let ending = match path {
        "" => "/v1/chat/completions",
        _ if path.ends_with("/chat/completions") => "",
        _ => "/chat/completions",
    };
    let (base, query) = (format!("{scheme}://{place}{path}"), uri.query());
    let url = format!("{base}{ending}{}", query.map_or(String::new(), |query| format!("?{query}")));

    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let values =
        query.into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.splitn(2, '=').last());
    let secrets = login.into_iter().flat_map(|login| login.splitn(2, ':')).chain(values);
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    Some(Parts {
        base,
        url,
        login: login.map(|login| decoded(login) + if login.contains(':') { "" } else { ":" }),
        secrets: secrets.flat_map(|secret| [secret.to_owned(), decoded(secret)]).collect(),
        is_loopback: host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.is_loopback()),
    })
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.parts(Role::TEACHER).as_ref().map_or("(not a URL)", |parts| &parts.base))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Address({self})")
    }
}

impl FromStr for Address {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl From<String> for Address {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chats_go_below_the_base_and_keep_its_query() {
        for (given, expected) in [
            ("http://[::1]:8080", "http://[::1]:8080/v1/chat/completions"),
            ("https://a.test/openai/v1/", "https://a.test/openai/v1/chat/completions"),
            ("https://me:pw@a.test/chat/completions?v=2", "https://a.test/chat/completions?v=2"),
        ] {
            assert_eq!(split(given).unwrap().url, expected);
        }
        assert_eq!(split("http://me:a%2Fb@a.test").unwrap().login.unwrap(), "me:a/b");
        let exposed = ["http://a.test", "https://a.test", "http://localhost:1", "http://[::1]"];
        assert_eq!(exposed.map(|url| Address(url.into()).is_exposed()), [true, false, false, false]);
    }

    #[test]
    fn no_form_of_it_shows_a_secret() {
        for (text, is_valid) in [
            ("https://me:secret@a.test/v1", true),
            ("https://secret@a.test", true),
            ("https://a.test/v1?key=secret", true),
            ("https://me:1/secret@a.test", false),
            ("https://me:secret#@a.test", false),
            ("https://me:secret", false),
            ("me:secret@a.test", false),
            ("secret", false),
        ] {
            let address = Address(text.into());
            let shown =
                format!("{address} {address:?} {} {:?}", serde_json::json!(address), address.validate());
            assert!(!shown.contains("secret") && address.validate().is_ok() == is_valid, "{text}: {shown}");
        }
    }
}
