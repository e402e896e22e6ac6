//! A base model's name, with no local path in it.

use std::path::Path;

/// A base model, as others may know it.
#[derive(Debug, PartialEq)]
pub(super) enum BaseName {
    Hub(String),
    /// The last part of a folder's path.
    Local(String),
}

impl BaseName {
    pub fn of(name_or_path: &str) -> Self {
        let is_hub_name = |name: &str| name.contains('/') && hub::is_repo_name(name);
        if is_hub_name(name_or_path) && !Path::new(name_or_path).exists() {
            return Self::Hub(name_or_path.into());
        }
        let parts: Vec<_> = name_or_path.split(['/', '\\']).filter(|part| !part.is_empty()).collect();
        let cached = match parts[..] {
            [.., folder, "snapshots", _] => {
                folder.strip_prefix("models--").map(|name| name.replace("--", "/"))
            }
            _ => None,
        };
        match cached.filter(|name| is_hub_name(name)) {
            Some(name) => Self::Hub(name),
            None => Self::Local(parts.last().copied().unwrap_or_default().into()),
        }
    }

    pub fn as_str(&self) -> &str {
        let (Self::Hub(name) | Self::Local(name)) = self;
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_becomes_a_hub_name_or_its_last_part() {
        for name in ["Qwen/Qwen3-1.7B", "/home/me/.cache/hub/models--Qwen--Qwen3-1.7B/snapshots/0123abcd/"] {
            assert_eq!(BaseName::of(name), BaseName::Hub("Qwen/Qwen3-1.7B".into()));
        }
        for path in ["/home/me/tests/fixtures", "./fixtures/", r"C:\me\fixtures", "fixtures"] {
            assert_eq!(BaseName::of(path), BaseName::Local("fixtures".into()), "{path}");
        }
        // It has a Hub name's form, but it is there.
        assert_eq!(BaseName::of("src/commands"), BaseName::Local("commands".into()));
    }
}
