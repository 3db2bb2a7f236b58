use std::{env, fmt, ops::Range};

use crate::{Error, Result};

/// This process's place among those of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    index: usize,
    world_size: usize,
    local: usize,
}

/// The variables that one launcher sets.
struct Launcher {
    index: &'static str,
    world_size: &'static str,
    local: Option<&'static str>,
    /// Whether it is usual for it to start another launcher, whose numbers then count.
    is_scheduler: bool,
}

const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        index: "RANK",
        world_size: "WORLD_SIZE",
        local: Some("LOCAL_RANK"),
        is_scheduler: false,
    },
    Launcher {
        index: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        is_scheduler: false,
    },
    Launcher {
        index: "PMI_RANK",
        world_size: "PMI_SIZE",
        local: Some("MPI_LOCALRANKID"),
        is_scheduler: false,
    },
    // A batch script has SLURM_NTASKS too, and is one process. Only `srun` sets this.
    Launcher {
        index: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        local: Some("SLURM_LOCALID"),
        is_scheduler: true,
    },
    Launcher {
        index: "SKYPILOT_NODE_RANK",
        world_size: "SKYPILOT_NUM_NODES",
        local: None,
        is_scheduler: true,
    },
];

impl Rank {
    /// The only process of its job.
    pub const SOLO: Self = Self { index: 0, world_size: 1, local: 0 };

    /// Rank `index` of `world_size`, all on one machine.
    ///
    /// # Errors
    ///
    /// Unless `index` is below `world_size`.
    pub fn new(index: usize, world_size: usize) -> Result<Self> {
        if index >= world_size {
            return Err(bad(format_args!(
                "rank {index} is not below the world size, {world_size}"
            )));
        }
        Ok(Self { index, world_size, local: index })
    }

    /// Reads the variables of torchrun, Open MPI, MPICH, SLURM's `srun` or SkyPilot. With none of
    /// them, it is [`SOLO`](Self::SOLO).
    ///
    /// Where one launcher has started another, as `srun torchrun` does, the inner one counts.
    ///
    /// # Errors
    ///
    /// If the variables are not numbers, or contradict each other.
    pub fn from_env() -> Result<Self> {
        Self::read(&|name| env::var_os(name).map(|value| value.to_string_lossy().into()))
    }

    /// Its number, from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// How many ranks the job has.
    pub fn world_size(self) -> usize {
        self.world_size
    }

    /// Its number among the ranks on its machine. 0 if the launcher does not say.
    pub fn local(self) -> usize {
        self.local
    }

    /// Its part of `0..len`, when that is split as evenly as it can be, in the order of the ranks.
    pub fn share(self, len: usize) -> Range<usize> {
        let edge = |index: usize| (len as u128 * index as u128 / self.world_size as u128) as usize;
        edge(self.index)..edge(self.index + 1)
    }

    fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let number =
            |name: &'static str| match variable(name).filter(|text| !text.trim().is_empty()) {
                Some(text) => match text.trim().parse() {
                    Ok(value) => Ok(Some(Claim { name, value })),
                    Err(_) => Err(bad(format_args!("{name} is {text:?}, and not a whole number"))),
                },
                None => Ok(None),
            };
        let (mut index, mut world_size, mut local) = (None, None, None);
        for launcher in &LAUNCHERS {
            // `RANK` alone may well mean something else.
            let Some(size) = number(launcher.world_size)? else { continue };
            let own = number(launcher.index)?;
            let own_local = launcher.local.map_or(Ok(None), number)?;
            let sizes_agree = Claim::agree(world_size, Some(size));
            // torchrun sets `GROUP_RANK`, and any launcher may have started it. Without that, `RANK`
            // is a script's own, perhaps exported once for all of a scheduler's tasks.
            let is_by_hand =
                index.is_some_and(|index: Claim| index.name == "RANK") && sizes_agree.is_ok();
            let may_be_outer =
                variable("GROUP_RANK").is_some() || (launcher.is_scheduler && !is_by_hand);
            let agrees = sizes_agree.and(Claim::agree(index, own));
            if may_be_outer && index.is_some() && agrees.is_err() {
                continue;
            }
            agrees?;
            if !may_be_outer {
                Claim::agree(local, own_local)?;
            }
            (index, world_size, local) =
                (index.or(own), world_size.or(Some(size)), local.or(own_local));
        }
        let Some(size) = world_size.filter(|size| size.value != 1 || index.is_some()) else {
            return Ok(Self::SOLO);
        };
        let index =
            index.ok_or_else(|| bad(format_args!("{size}, but no variable gives the rank")))?;
        if let Some(claim) =
            [Some(index), local].into_iter().flatten().find(|c| c.value >= size.value)
        {
            return Err(bad(format_args!("{claim}, but {size}")));
        }
        Ok(Self { index: index.value, world_size: size.value, local: local.map_or(0, |c| c.value) })
    }
}

/// A number, and the variable that gave it.
#[derive(Clone, Copy)]
struct Claim {
    name: &'static str,
    value: usize,
}

impl Claim {
    fn agree(a: Option<Self>, b: Option<Self>) -> Result<()> {
        match a.zip(b) {
            Some((a, b)) if a.value != b.value => Err(bad(format_args!("{a}, but {b}"))),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.name, self.value)
    }
}

fn bad(problem: fmt::Arguments<'_>) -> Error {
    Error::BadRank { problem: problem.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN_MPI: &str =
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1";
    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 GROUP_RANK=1";
    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";
    const NODES: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0";

    fn read(variables: &str) -> Result<Rank> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Rank::read(&|name| pairs().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn each_launcher_is_read_and_the_inner_one_counts() {
        for variables in [
            OPEN_MPI.into(),
            TORCHRUN.into(),
            SRUN.into(),
            "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1".into(),
            format!("{SRUN} PMI_RANK=5 PMI_SIZE=8"),
            format!("{SRUN} WORLD_SIZE=8"),
            format!("{NODES} {OPEN_MPI}"),
            format!("{NODES} {TORCHRUN} PMI_RANK=1 PMI_SIZE=2"),
            format!("{TORCHRUN} SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2"),
        ] {
            assert_eq!(
                read(&variables).unwrap(),
                Rank { index: 5, world_size: 8, local: 1 },
                "{variables}"
            );
        }
        let node = read("SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2").unwrap();
        assert_eq!(node, Rank { index: 1, world_size: 2, local: 0 });
        for variables in
            ["", "RANK=high", "WORLD_SIZE=1", "WORLD_SIZE=", "SLURM_PROCID=0 SLURM_NTASKS=8"]
        {
            assert_eq!(read(variables).unwrap(), Rank::SOLO, "{variables}");
        }
    }

    #[test]
    fn contradictions_are_named() {
        for (variables, cause) in [
            (
                &*format!("{OPEN_MPI} RANK=0 WORLD_SIZE=8"),
                "RANK is 0, but OMPI_COMM_WORLD_RANK is 5",
            ),
            (&format!("{SRUN} WORLD_SIZE=4"), "WORLD_SIZE is 4, but SLURM_STEP_NUM_TASKS is 8"),
            (&format!("{SRUN} RANK=0 WORLD_SIZE=8"), "RANK is 0, but SLURM_PROCID is 5"),
            (&format!("{OPEN_MPI} WORLD_SIZE=8 LOCAL_RANK=0"), "LOCAL_RANK is 0, but OMPI_"),
            ("RANK=4 WORLD_SIZE=4", "RANK is 4, but WORLD_SIZE is 4"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK is 2, but"),
            ("WORLD_SIZE=4", "no variable gives the rank"),
            ("RANK=-1 WORLD_SIZE=4", "RANK is \"-1\""),
        ] {
            let message = read(variables).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn shares_cover_the_whole_once() {
        let shares = [0, 1, 2, 3].map(|index| Rank::new(index, 4).unwrap().share(6));
        assert_eq!(shares, [0..1, 1..3, 3..4, 4..6]);
        assert_eq!(Rank::SOLO.share(usize::MAX), 0..usize::MAX);
    }
}
