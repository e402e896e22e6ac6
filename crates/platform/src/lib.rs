//! What differs between Linux, macOS and Windows. Only Linux's side has been run; the others are type-checked.
//!
//! ```
//! assert!(platform::memory::resident_bytes() > Some(0));
//! ```

pub mod files;
pub mod libraries;
pub mod memory;
pub mod process;
