//! Two processes in network namespaces of their own, with a slow link between them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::cases::{CASES, compare, spread, training};
use super::running::Running;
use super::{Setting, mpich, on_cpu};
use crate::process;
use crate::program::Program;
use crate::verdict::Verdict;

/// From a range that is kept for benchmarks. The namespaces reach nothing but each other.
const ADDRESSES: [&str; 2] = ["198.18.0.1", "198.18.0.2"];
const DELAY: Duration = Duration::from_millis(20);

/// They are deleted with this.
struct Namespaces([String; 2]);

fn shell(script: &str) -> Result<String> {
    Ok(process::run(Command::new("sh").args(["-ec", script]))?.stdout)
}

/// Makes the interface `wire` in `namespace`, and returns the file that its frames go through.
fn open_wire(namespace: &str) -> Result<File> {
    let namespace = File::open(format!("/run/netns/{namespace}"))?;
    let open = move || {
        // SAFETY: it takes an open file, and moves only this thread, which ends here.
        let status = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
        ensure!(status == 0, io::Error::last_os_error());
        let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
        // SAFETY: all zeros are a valid `ifreq`, which is what this request takes.
        let status = unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_name[..4].copy_from_slice(&b"wire".map(|byte| byte as libc::c_char));
            request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
            libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
        };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(tap)
    };
    thread::spawn(open).join().expect("it does not panic")
}

/// Passes each frame on after the delay. Not every kernel has netem.
fn carry(mut from: File, mut to: File) {
    let ((sender, frames), mut frame) = (mpsc::channel(), [0; 2048]);
    thread::spawn(move || {
        while let Ok(length) = from.read(&mut frame) {
            drop(sender.send((Instant::now() + DELAY, frame[..length].to_vec())));
        }
    });
    thread::spawn(move || {
        for (due, frame) in frames {
            thread::sleep(due - Instant::now());
            drop(to.write_all(&frame));
        }
    });
}

impl Namespaces {
    fn new() -> Result<Self> {
        let own = Self([0, 1].map(|side| format!("temper-{}-{side}", std::process::id())));
        let mut ends = Vec::new();
        for (name, address) in own.0.iter().zip(ADDRESSES) {
            shell(&format!("ip netns add {name}"))?;
            ends.push(open_wire(name)?);
            shell(&format!(
                "ip -n {name} addr add {address}/24 dev wire; ip -n {name} link set wire up; ip -n {name} link set lo up"
            ))?;
        }
        for (from, to) in [(0, 1), (1, 0)] {
            carry(ends[from].try_clone()?, ends[to].try_clone()?);
        }
        Ok(own)
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(shell(&format!("ip netns delete {name}"))));
    }
}

pub fn check(setting: &Setting<'_>, verdict: &mut Verdict) -> Result<()> {
    let (prefix, namespaces) = (mpich()?, Namespaces::new()?);
    let [first, second] = &namespaces.0;
    // It stands where ssh would. The second process gets a host name of its own too.
    let (remote, [_, address]) = (setting.folder()?, ADDRESSES);
    let enter = format!(r#"exec ip netns exec {second} unshare --uts sh -c "hostname second; $*""#);
    fs::write(
        &remote,
        format!("#!/bin/sh\nwhile [ \"$1\" != {address} ]; do shift; done; shift\n{enter}\n"),
    )?;
    fs::set_permissions(&remote, fs::Permissions::from_mode(0o755))?;
    let launcher = format!(
        "ip netns exec {first} {}/bin/mpiexec -launcher ssh -launcher-exec {} -iface wire -hosts {} -n 2",
        prefix.display(),
        remote.display(),
        ADDRESSES.join(",")
    );
    let (launcher, cpu) = (Vec::from_iter(launcher.split(' ')), on_cpu(&prefix)?.env("UCX_TLS", "tcp"));
    let received = || {
        Ok::<_, anyhow::Error>(
            shell(&format!("ip netns exec {second} cat /sys/class/net/wire/statistics/rx_bytes"))?
                .trim()
                .parse::<u64>()?,
        )
    };

    for ((name, model, data, options), more) in CASES.into_iter().zip(["--shard-weights", "", ""]) {
        let (options, alone, out) =
            (cpu.then(&training(model, data, options)), setting.folder()?, setting.folder()?);
        Program::Temper(setting.temper).train(&spread(&options, 1), &alone, 10)?;
        let before = received()?;
        Running::start(&launcher, setting.temper, &spread(&options, 2).and(more).with("--output-dir", &out))?
            .succeed()?;
        let bytes = received()? - before;
        compare(verdict, &format!("{name} {more} across 20 ms each way"), [&out, &alone], 1e-5)?;
        // Ten gradients of about 10,000 f32.
        verdict.check(bytes > 380_000, format!("{name}: {bytes} bytes crossed the link"));
    }
    Ok(())
}
