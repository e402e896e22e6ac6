//! JSON settings, read with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

/// The index of the largest published mixtures is about a tenth of this.
const MAX_BYTES: u64 = 128 << 20;
/// Bounds every width and count, so that the product of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// Bounds a tensor, so that the sum over all of a model's cannot.
const MAX_ELEMENTS: u64 = 1 << 40;

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    path: PathBuf,
    /// The keys that lead to this object, each with its dot.
    parents: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let values = tensor_file::read_json(path, MAX_BYTES)
            .map_err(|cause| Error::Json { path: path.into(), cause: cause.to_string() })?;
        Ok(Self { path: path.into(), parents: String::new(), values })
    }

    pub fn invalid(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        Error::Json { path: self.path.clone(), cause: format!("`{}{key}` {cause}", self.parents) }
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        Error::Unsupported { path: self.path.clone(), setting: format!("{}{key}", self.parents), value }
    }

    /// The value, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|cause| self.invalid(key, format!("is wrong: {cause}")))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A width or a count, which is `default` if it is absent.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize, Error> {
        match self.get(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(self.invalid(key, format!("is {size}; it must be from 1 to {MAX_SIZE}"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    /// Refuses `key` if it makes a tensor of an impossible `shape`.
    pub fn check_shape(&self, key: &str, shape: &[usize]) -> Result<(), Error> {
        match shape.iter().fold(1, |count: u64, size| count.saturating_mul(*size as u64)) {
            ..=MAX_ELEMENTS => Ok(()),
            _ => Err(self.invalid(key, format!("makes a tensor of {shape:?}, over {MAX_ELEMENTS} values"))),
        }
    }

    /// A positive number, which is `default` if it is absent.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, Error> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 && (number as f32).is_finite() => Ok(number),
            Some(number) => Err(self.invalid(key, format!("is {number}; it must be positive"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    pub fn child(&self, key: &str) -> Result<Option<Self>, Error> {
        let parents = format!("{}{key}.", self.parents);
        Ok(self.get(key)?.map(|values| Self { path: self.path.clone(), parents, values }))
    }

    /// The same settings, with each entry of the object `defaults` that they lack.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let (mut own, Value::Object(defaults)) = (self.clone(), defaults) else {
            panic!("defaults are an object")
        };
        defaults.into_iter().for_each(|(key, value)| _ = own.values.entry(key).or_insert(value));
        own
    }

    pub fn without(&self, key: &str) -> Self {
        let mut own = self.clone();
        own.values.remove(key);
        own
    }

    /// Refuses the setting unless it is absent.
    pub fn absent(&self, key: &str) -> Result<(), Error> {
        self.get::<Value>(key)?.map_or(Ok(()), |_| Err(self.unsupported(key)))
    }

    /// Refuses the setting unless it is absent or `expected`.
    pub fn only<T: DeserializeOwned + PartialEq>(&self, key: &str, expected: T) -> Result<(), Error> {
        match self.get::<T>(key)? {
            Some(found) if found != expected => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }
}
