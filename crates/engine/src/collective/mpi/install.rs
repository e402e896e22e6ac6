//! Finding MPI's library and its launcher.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use libloading::Library;

use crate::collective::placement::Launcher;
use crate::{Error, Result};

const VARIABLE: &str = "TEMPER_MPI_LIBRARY";
const MPICH: [&str; 3] = ["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"];
const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.40.dylib"];
const REMEDY: &str =
    "install MPICH or Open MPI, as with `conda install -c conda-forge mpich` or `apt install mpich`";

fn mpiexec() -> Option<PathBuf> {
    let named = |folder: PathBuf| Some(folder.join("mpiexec")).filter(|path| path.is_file());
    env::split_paths(&env::var_os("PATH")?).find_map(named)
}

/// The library that belongs with `launcher`, or any.
pub(super) fn library(launcher: Option<Launcher>) -> Result<(Library, PathBuf), String> {
    let names = match launcher {
        Some(Launcher::Mpich) => MPICH.to_vec(),
        Some(Launcher::OpenMpi) => OPEN_MPI.to_vec(),
        _ => [&MPICH[..], &OPEN_MPI].concat(),
    };
    if let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        return open(&path)
            .map_err(|error| format!("MPI does not load ({error}); correct or unset {VARIABLE}"));
    }
    // The launcher need not be on the path, but it is this process's parent.
    let parent = platform::process::parent_program();
    let programs = parent.filter(|_| launcher.is_some()).into_iter().chain(mpiexec());
    let folders = programs.filter_map(|program| Some(program.parent()?.with_file_name("lib")));
    let mut paths =
        folders.chain([PathBuf::new()]).flat_map(|folder| names.iter().map(move |it| folder.join(it)));
    paths
        .find_map(|path| open(&path).ok())
        .ok_or_else(|| format!("{} is missing ({REMEDY}; {VARIABLE} names the library's file)", names[0]))
}

fn open(path: &Path) -> Result<(Library, PathBuf), libloading::Error> {
    // SAFETY: a library of this name is MPI, whose initialisers ask nothing of the caller. Open MPI's plug-ins need
    // its symbols to be global.
    #[cfg(unix)]
    let library =
        unsafe { libloading::os::unix::Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_GLOBAL) }?;
    // SAFETY: the same.
    #[cfg(not(unix))]
    let library = unsafe { Library::new(path) }?;
    Ok((library.into(), path.into()))
}

/// What is installed, for the doctor.
pub(crate) fn describe() -> Result<String, String> {
    let found = library(None).and_then(|(_, path)| {
        let launcher = mpiexec().ok_or_else(|| format!("mpiexec is not on the path ({REMEDY})"))?;
        Ok(format!("{}, {}", path.display(), launcher.display()))
    });
    found.map_err(|why| format!("{why}; only several processes on the CPU need it"))
}

/// The `mpiexec` on the path.
#[derive(Debug)]
pub struct MpiLauncher {
    program: PathBuf,
    is_open_mpi: bool,
}

impl MpiLauncher {
    /// Finds it, or says how to install one.
    pub fn find() -> Result<Self> {
        let missing =
            || Error::Device(format!("several processes on the CPU need mpiexec on the path; {REMEDY}"));
        let program = mpiexec().ok_or_else(missing)?;
        let version =
            Command::new(&program).arg("--version").stdin(Stdio::null()).output().map_err(|_| missing())?;
        let version = String::from_utf8_lossy(&version.stdout);
        Ok(Self { program, is_open_mpi: version.contains("Open MPI") || version.contains("OpenRTE") })
    }

    /// A command that starts `count` copies of the program that is added to it. They stay on this machine, talk
    /// through shared memory, and may use all its cores.
    pub fn local(&self, count: usize) -> Command {
        // MPICH's usual launcher listens on every address. This one of its own opens no port.
        let forker = Some(self.program.with_file_name("mpiexec.gforker"))
            .filter(|it| !self.is_open_mpi && it.is_file());
        let (mut command, count) =
            (Command::new(forker.as_ref().unwrap_or(&self.program)), count.to_string());
        if self.is_open_mpi {
            command.args(["--host", &format!("localhost:{count}"), "--bind-to", "none", "--oversubscribe"]);
            command.args([
                "--allow-run-as-root",
                "--mca",
                "pml",
                "ob1",
                "--mca",
                "btl",
                "^tcp,ofi,uct,openib",
            ]);
            command.args(["-n", &count]);
            return command;
        }
        command.envs([("UCX_TLS", "self,sm"), ("FI_TCP_IFACE", "lo"), ("FI_SOCKETS_IFACE", "lo")]);
        command.env("MPIEXEC_TIMEOUT", "0");
        match forker {
            Some(_) => {
                command.args(["-n", &count, "/bin/sh", "-c", r#"MPI_LOCALRANKID=$PMI_RANK exec "$0""#])
            }
            None => command.args(["-launcher", "fork", "-hosts", "localhost", "-n", &count]),
        };
        command
    }

    /// Whether a line of the launcher's standard error is its own account of a process's end.
    pub fn is_report(line: &str) -> bool {
        line.starts_with('[') && line.contains(":Return code = ")
    }

    /// How process `rank` died, from what the launcher has printed.
    pub fn cause_of_death(report: &str, rank: usize) -> Option<String> {
        let own = report.lines().find(|line| line.contains(&format!("]{rank}:Return code")));
        let own = own.and_then(|line| line.split_once("signaled with "));
        Some(
            own.or_else(|| report.lines().find_map(|line| line.split_once("EXIT STRING: ")))?.1.trim().into(),
        )
    }
}
