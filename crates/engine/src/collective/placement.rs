//! Where a launcher has put this process, from its usual variables.

use crate::{Error, Result};

/// More processes than any job has.
const MOST_PROCESSES: usize = 4096;
/// torchrun's default for `MASTER_PORT`.
const MASTER_PORT: u16 = 29_500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    /// Or anything else that sets its variables.
    Torchrun,
    OpenMpi,
    Mpich,
    Slurm,
}

/// Each launcher's variables for the rank, the size and the rank on this machine. A launcher comes before those that
/// may have started it. Slurm's size is that of a step, which a batch script's own commands do not have.
const LAUNCHERS: [(Launcher, [&str; 3]); 4] = [
    (Launcher::Torchrun, ["RANK", "WORLD_SIZE", "LOCAL_RANK"]),
    (Launcher::OpenMpi, ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"]),
    (Launcher::Mpich, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"]),
    (Launcher::Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]),
];

/// What tells one job from another. All of a job's processes have the same.
const JOB_VARIABLES: [&str; 3] = ["TEMPER_JOB_ID", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"];

/// One of several processes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its number, from 0.
    pub rank: usize,
    /// All processes, on all machines.
    pub size: usize,
    /// Its number on its own machine.
    pub local_rank: usize,
    pub(super) launcher: Launcher,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number<T: std::str::FromStr>(lookup: Lookup<'_>, name: &str) -> Result<Option<T>> {
    let refuse =
        |text: &str| Error::Setting(format!("{name} is {text:?}, which is not a number that it can be"));
    lookup(name).map(|text| text.trim().parse().map_err(|_| refuse(&text))).transpose()
}

impl Placement {
    /// The variables that [`from_env`](Self::from_env) reads.
    pub fn variables() -> impl Iterator<Item = &'static str> {
        LAUNCHERS.into_iter().flat_map(|(_, names)| names)
    }

    /// This process's place, if torchrun, srun or mpiexec started it as one of several.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(&variable)
    }

    fn read(lookup: Lookup<'_>) -> Result<Option<Self>> {
        let mut incomplete = None;
        for (launcher, names) in LAUNCHERS {
            let [rank, size, local_rank] = names.map(|name| number::<usize>(lookup, name));
            match (rank?, size?, local_rank?) {
                (Some(0), Some(1), _) => return Ok(None),
                (Some(rank), Some(size), _) if rank >= size || size > MOST_PROCESSES => {
                    return Err(Error::Setting(format!(
                        "{} is {rank} and {} is {size}; the first must be lower, and the second at most {MOST_PROCESSES}",
                        names[0], names[1]
                    )));
                }
                (Some(rank), Some(size), Some(local_rank)) => {
                    return Ok(Some(Self { rank, size, local_rank, launcher }));
                }
                (rank, Some(size @ 2..), _) => {
                    incomplete.get_or_insert((size, names[1], names[if rank.is_none() { 0 } else { 2 }]));
                }
                _ => {}
            }
        }
        incomplete.map_or(Ok(None), |(size, name, missing)| {
            Err(Error::Setting(format!(
                "{name} says that this is one of {size} processes, but {missing} is not set; start them with \
                 torchrun, srun or mpiexec, or unset {name}"
            )))
        })
    }

    /// Where process 0 listens, and what the job is known by.
    pub(super) fn meeting_place(&self) -> Result<((String, u16), String)> {
        self.meeting_place_in(&variable)
    }

    fn meeting_place_in(&self, lookup: Lookup<'_>) -> Result<((String, u16), String)> {
        let host =
            lookup("MASTER_ADDR").or_else(|| lookup("SLURM_STEP_NODELIST").map(|list| first_host(&list)));
        let host = host.ok_or_else(|| {
            Error::Setting("MASTER_ADDR is not set; set it to the address of process 0's machine".into())
        })?;
        // Jobs that share a machine get different ports.
        let spread = number::<u64>(lookup, "SLURM_JOB_ID")?.map_or(0, |job| (job % 2000) as u16);
        // torchrun's own store holds MASTER_PORT itself.
        let beside = number(lookup, "MASTER_PORT")?.unwrap_or(MASTER_PORT + spread).saturating_add(1);
        let job = JOB_VARIABLES.map(|name| lookup(name).unwrap_or_default()).join(" ");
        Ok(((host, number(lookup, "TEMPER_PORT")?.unwrap_or(beside)), format!("{job} {}", self.size)))
    }
}

/// The first of a list such as `gpu[03-05,09],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((before, after)) = rest.split_once('[').filter(|(before, _)| !before.contains(',')) {
        host = host + before + after.split([',', '-', ']']).next().unwrap_or_default();
        rest = after.split_once(']').map_or("", |(_, rest)| rest);
    }
    host + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(line: &str) -> impl Fn(&str) -> Option<String> {
        move |name| line.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let place = |line| Placement::read(&lookup(line)).unwrap().map(|it| (it.launcher, it.rank, it.size));
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0";
        let both = format!("{slurm} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1");
        assert_eq!(place(&both), Some((Launcher::Torchrun, 5, 8)));
        // Batch scripts export WORLD_SIZE, and srun sets the first two of MPICH's.
        let exported = format!("{slurm} WORLD_SIZE=2 PMI_RANK=1 PMI_SIZE=2");
        assert_eq!(place(&exported), Some((Launcher::Slurm, 1, 2)));
        assert_eq!(place("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0"), None);
        assert_eq!(place("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"), None);
    }

    #[test]
    fn one_of_several_never_passes_for_the_only_one() {
        for (line, cause) in [
            ("WORLD_SIZE=4", "RANK is not set"),
            ("WORLD_SIZE=4 RANK=0", "LOCAL_RANK is not set"),
            ("WORLD_SIZE=4 RANK=4 LOCAL_RANK=0", "must be lower"),
            ("PMI_SIZE=two PMI_RANK=0", "not a number"),
        ] {
            assert!(Placement::read(&lookup(line)).unwrap_err().to_string().contains(cause), "{line}");
        }
    }

    #[test]
    fn processes_meet_beside_torchruns_port_or_on_the_steps_first_host() {
        let placement = Placement { rank: 0, size: 2, local_rank: 0, launcher: Launcher::Slurm };
        let address = |line| placement.meeting_place_in(&lookup(line)).unwrap().0;
        assert_eq!(address("MASTER_ADDR=a MASTER_PORT=700"), ("a".into(), 701));
        assert_eq!(address("MASTER_ADDR=a MASTER_PORT=700 TEMPER_PORT=9"), ("a".into(), 9));
        assert_eq!(
            address("SLURM_STEP_NODELIST=r[2-3]n[07,09].ib,x SLURM_JOB_ID=2005"),
            ("r2n07.ib".into(), 29_506)
        );
        assert_eq!(first_host("login,gpu[1-2]"), "login");
    }
}
