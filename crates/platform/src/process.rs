//! Child processes and signals.

use std::io;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

/// A process group that is killed when this is dropped, and when the program ends in any other way.
///
/// Its leader is a shell that waits for the end of a pipe, which only this process holds open. Windows has no such
/// leader, so there the child's own children outlive it.
#[derive(Debug)]
pub struct Group(Option<Child>);

impl Group {
    /// Puts `command` in a new group, where Ctrl-C cannot kill it under the step that is to be saved.
    #[cfg(unix)]
    pub fn around(command: &mut Command) -> Self {
        use std::os::unix::process::CommandExt;
        use std::process::Stdio;

        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", "trap '' HUP INT TERM; read -r line; kill -s KILL 0"]).process_group(0);
        // Where there is no shell, the child leads the group, and only it is ended.
        let leader = leader.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        command.process_group(leader.as_ref().map_or(0, |leader| leader.id() as i32));
        Self(leader)
    }

    /// Puts `command` in a new group, where Ctrl-C cannot kill it under the step that is to be saved.
    #[cfg(windows)]
    pub fn around(command: &mut Command) -> Self {
        const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
        std::os::windows::process::CommandExt::creation_flags(command, CREATE_NEW_PROCESS_GROUP);
        Self(None)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        self.0.as_mut().map(Child::wait);
    }
}

/// Whether a child was ended from outside: by the user, or for want of the host's memory.
pub fn was_stopped(status: ExitStatus) -> bool {
    #[cfg(unix)]
    return matches!(
        std::os::unix::process::ExitStatusExt::signal(&status),
        Some(libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP)
    );
    #[cfg(windows)]
    {
        const STATUS_CONTROL_C_EXIT: u32 = 0xc000_013a;
        status.code() == Some(STATUS_CONTROL_C_EXIT.cast_signed())
    }
}

/// The signal of a closed terminal, unless there is none or it is ignored, as under `nohup`.
pub fn hangup() -> Option<i32> {
    #[cfg(unix)]
    {
        let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: with no new action, `sigaction` only writes the present one to `action`, and all zeros are a
        // valid value of that plain C struct if it fails.
        let handler = unsafe {
            libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
            action.assume_init().sa_sigaction
        };
        (handler != libc::SIG_IGN).then_some(libc::SIGHUP)
    }
    #[cfg(windows)]
    None
}

/// This program, to be started again.
pub fn own_program() -> io::Result<PathBuf> {
    // Linux's link leads to this very program, even if its file has been replaced since.
    Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists()).map_or_else(std::env::current_exe, Ok)
}

/// The program that started this one, where the system says.
pub fn parent_program() -> Option<PathBuf> {
    #[cfg(unix)]
    return std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok();
    #[cfg(windows)]
    None
}

/// The machine's name.
pub fn host_name() -> Option<String> {
    #[cfg(target_os = "linux")]
    return std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    #[cfg(not(target_os = "linux"))]
    sysinfo::System::host_name()
}

/// Text that is the same for processes that may use the same cores, where the system says.
pub fn allowed_cores() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).map(String::from)
}
