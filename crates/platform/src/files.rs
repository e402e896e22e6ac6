//! Kinds of file.

use std::fs::Permissions;
#[cfg(unix)]
pub use std::os::unix::fs::symlink;
#[cfg(windows)]
pub use std::os::windows::fs::symlink_file as symlink;
use std::path::Path;

/// Whether `path` is a pipe, which can be read only once.
pub fn is_pipe(path: &Path) -> bool {
    #[cfg(unix)]
    return path.metadata().is_ok_and(|found| std::os::unix::fs::FileTypeExt::is_fifo(&found.file_type()));
    #[cfg(windows)]
    path.starts_with(r"\\.\pipe")
}

/// What a new file asks for so that it follows the umask, where there is one.
pub fn usual_permissions() -> Option<Permissions> {
    #[cfg(unix)]
    return Some(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    #[cfg(windows)]
    None
}
