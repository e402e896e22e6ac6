//! Two processes in network namespaces of their own, with a slow link between them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;

use super::cases::{CASES, compare, spread, training};
use super::running::Running;
use super::{Setting, mpich, on_cpu};
use crate::process;
use crate::program::Program;
use crate::verdict::Verdict;

/// From a range that is kept for benchmarks. The namespaces reach nothing but each other.
const ADDRESSES: [&str; 2] = ["198.18.0.1", "198.18.0.2"];

/// They are deleted with this.
struct Namespaces([String; 2]);

fn shell(script: &str) -> Result<String> {
    Ok(process::run(Command::new("sh").args(["-ec", script]))?.stdout)
}

impl Namespaces {
    fn new() -> Result<Self> {
        let own = Self([0, 1].map(|side| format!("temper-{}-{side}", std::process::id())));
        let [first, second] = &own.0;
        shell(&format!(
            "ip netns add {first}; ip netns add {second}
             ip link add wire netns {first} type veth peer name wire netns {second}"
        ))?;
        for (name, address) in own.0.iter().zip(ADDRESSES) {
            shell(&format!(
                "ip -n {name} addr add {address}/24 dev wire; ip -n {name} link set wire up; ip -n {name} link set lo up
                 tc -n {name} qdisc add dev wire root netem delay 20ms"
            ))?;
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
