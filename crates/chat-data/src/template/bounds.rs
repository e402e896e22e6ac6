//! The bounds on one rendering. Counting instructions is not enough: a few of them can double a text until
//! memory runs out, and what a macro prints is kept in memory before any of it reaches the output.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

use minijinja::value::{Rest, ValueKind};
use minijinja::{Error, ErrorKind, Value};

pub(super) const MAX_TEXT_BYTES: usize = 64 << 20;
pub(super) const MAX_INSTRUCTIONS: u64 = 100_000_000;
pub(super) const MAX_TIME: Duration = Duration::from_secs(10);
pub(super) const MAX_DEPTH: usize = 256;
/// The most that the large values of one rendering may take together.
pub(super) const MAX_SPENT_BYTES: usize = 1 << 30;
/// Smaller values are not counted: templates build a long text by giving a name to each longer start of it.
const LARGE_BYTES: usize = 1 << 20;

thread_local! {
    /// When this thread's rendering began.
    static STARTED: Cell<Instant> = Cell::new(Instant::now());
    /// The bytes that it has printed, into the output or into a variable.
    static PRINTED: Cell<usize> = const { Cell::new(0) };
    static SPENT: Cell<usize> = const { Cell::new(0) };
}

/// The text of one rendering.
pub(super) struct Output(pub Vec<u8>);

impl Output {
    /// Begins a rendering on this thread.
    pub fn start() -> Self {
        STARTED.set(Instant::now());
        PRINTED.set(0);
        SPENT.set(0);
        Self(Vec::with_capacity(1024))
    }
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check_size(self.0.len() + bytes.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn check_size(size: usize) -> Result<(), Error> {
    if size > MAX_TEXT_BYTES { Err(ErrorKind::WriteFailure.into()) } else { Ok(()) }
}

pub(super) fn count_printed(bytes: usize) -> Result<(), Error> {
    PRINTED.set(PRINTED.get().saturating_add(bytes));
    check_size(PRINTED.get())
}

/// Checks the time, and the size of `values`, which have just been given names.
pub(super) fn check_bound(values: Rest<Value>) -> Result<(), Error> {
    let size = |value: &Value| match value.as_str() {
        Some(text) => text.len(),
        None => value.len().unwrap_or(0).saturating_mul(size_of::<Value>()),
    };
    values.iter().map(size).try_for_each(spend)?;
    check_time()
}

/// The same for values that may hold their own earlier selves, and so grow deeper without end.
pub(super) fn check_nested(values: Rest<Value>) -> Result<(), Error> {
    values.iter().try_for_each(|value| spend(deep_size(value)?))?;
    check_time()
}

fn check_time() -> Result<(), Error> {
    if STARTED.get().elapsed() > MAX_TIME { Err(ErrorKind::OutOfFuel.into()) } else { Ok(()) }
}

/// Counts a value of `size` bytes that is about to be made, or has just been.
pub(super) fn spend(size: usize) -> Result<(), Error> {
    if size < LARGE_BYTES {
        return Ok(());
    }
    check_size(size)?;
    SPENT.set(SPENT.get() + size);
    if SPENT.get() > MAX_SPENT_BYTES { Err(ErrorKind::WriteFailure.into()) } else { check_time() }
}

/// About the bytes that `value` would take if nothing in it were shared.
pub(super) fn deep_size(value: &Value) -> Result<usize, Error> {
    fn add(value: &Value, depth: usize, total: &mut usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(ErrorKind::BadSerialization.into());
        }
        *total += value.as_str().map_or(size_of::<Value>(), str::len);
        let kind = value.kind();
        if matches!(kind, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            for item in value.try_iter().into_iter().flatten() {
                *total += size_of::<Value>();
                add(&item, depth + 1, total)?;
                if kind == ValueKind::Map {
                    add(&value.get_item(&item).unwrap_or_default(), depth + 1, total)?;
                }
            }
        }
        check_size(*total)
    }
    let mut total = 0;
    add(value, 0, &mut total).map(|()| total)
}
