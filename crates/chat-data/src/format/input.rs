//! Files, and pipes as files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::{DataError, Result};

/// Whether `path` is `-`, for standard input, or a pipe.
pub(crate) fn is_pipe(path: &Path) -> bool {
    path == Path::new("-") || platform::files::is_pipe(path)
}

/// Opens a dataset's file at its start, as a [`Loader`](crate::Loader) does: `path` may be a pipe, or `-` for
/// standard input, even one that has been read before.
///
/// A pipe is first copied to a nameless file, which lasts as long as the process. Its handles share one
/// position, so finish with one before opening the next.
pub fn open_file(path: &Path) -> Result<File> {
    static COPIES: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());
    if !is_pipe(path) {
        return File::open(path).map_err(DataError::io(path));
    }
    let is_input = path == Path::new("-");
    if is_input && io::stdin().is_terminal() {
        return Err(DataError::file(path, "standard input is a terminal; pipe the data in, or name a file"));
    }
    let open = || {
        let mut copies = COPIES.lock().unwrap_or_else(PoisonError::into_inner);
        if !copies.contains_key(path) {
            let mut copy = tempfile::tempfile()?;
            if is_input {
                io::copy(&mut io::stdin(), &mut copy)
            } else {
                io::copy(&mut File::open(path)?, &mut copy)
            }?;
            copies.insert(path.to_owned(), copy);
        }
        let mut file = copies[path].try_clone()?;
        file.rewind().map(|()| file)
    };
    open().map_err(DataError::io(path))
}
