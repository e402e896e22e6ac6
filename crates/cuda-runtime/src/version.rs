//! Releases of CUDA, and compute capabilities.

use std::fmt;

/// A major and a minor number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32, pub u32);

impl Version {
    /// From CUDA's form, in which 12.4 is 12040.
    pub(crate) fn from_packed(number: u32) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }

    /// From a capability as compilers name it, in which 8.6 is 86.
    pub(crate) fn from_architecture(number: u32) -> Self {
        Self(number / 10, number % 10)
    }

    pub(crate) fn architecture(self) -> u32 {
        10 * self.0 + self.1
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}
