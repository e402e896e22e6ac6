//! Linux's figures, which take in the limits that schedulers and containers set.

use std::fs;
use std::path::Path;

/// The resident bytes, where the system says.
pub fn resident_bytes() -> Option<u64> {
    listed_bytes("/proc/self/status", "VmRSS:")
}

/// The most that have been resident.
pub fn peak_bytes() -> Option<u64> {
    listed_bytes("/proc/self/status", "VmHWM:")
}

/// What is free and what this process already has, within its cgroups' limits and its own.
pub fn available_bytes() -> Option<u64> {
    let resident = resident_bytes()?;
    let usable = listed_bytes("/proc/meminfo", "MemAvailable:")? + resident;
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_cgroups = cgroup_room(Path::new("/sys/fs/cgroup"), &membership, resident);
    let limits = fs::read_to_string("/proc/self/limits").unwrap_or_default();
    // `ulimit -v` and `-d` count what is mapped, though it was never touched.
    let own = [("Max address space", "VmSize:"), ("Max data size", "VmData:")].map(|(limit, mapped)| {
        let untouched = listed_bytes("/proc/self/status", mapped)?.saturating_sub(resident);
        Some(listed(&limits, limit)?.saturating_sub(untouched))
    });
    Some(own.into_iter().chain([in_cgroups]).flatten().fold(usable, u64::min))
}

/// The least that the process's cgroup and those above it leave to it, as Slurm, systemd and containers set
/// them. `membership` is the text of `/proc/self/cgroup`.
fn cgroup_room(root: &Path, membership: &str, resident: u64) -> Option<u64> {
    let room = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, held) = match controllers {
            "" => (root.to_owned(), "memory.max", "anon "),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes", "total_rss ")
            }
            _ => return None,
        };
        // A container may see its own cgroup as the root, under a path that is the host's.
        let each = Path::new(path.trim_start_matches('/')).ancestors().filter_map(|group| {
            let read = |name, label| listed(&fs::read_to_string(root.join(group).join(name)).ok()?, label);
            let others = read("memory.stat", held).unwrap_or(0).saturating_sub(resident);
            Some(read(limit, "")?.saturating_sub(others))
        });
        each.min()
    };
    membership.lines().filter_map(room).min()
}

/// The number after `label` at the start of a line.
fn listed(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn listed_bytes(path: &str, label: &str) -> Option<u64> {
    Some(listed(&fs::read_to_string(path).ok()?, label)? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_above_the_process_counts_less_what_others_hold() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("jobs/7/step/memory.max", "max\n"),
            ("jobs/7/memory.max", "4000\n"),
            ("jobs/7/memory.stat", "anon_thp 9\nanon 600\nfile 3000\n"),
            ("jobs/memory.max", "9000\n"),
            ("jobs/8/memory.max", "10\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
            ("memory/jobs/7/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let room = |membership| cgroup_room(root.path(), membership, 100);
        assert_eq!(room("0::/jobs/7/step\n"), Some(3500));
        assert_eq!(room("5:cpu:/jobs/8\n4:memory:/jobs/7\n0::/\n"), Some(2000));
        assert_eq!(room("4:memory:/docker/unseen\n"), Some(7000));
        assert_eq!(room("0::/\n"), None);
    }
}
