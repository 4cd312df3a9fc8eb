//! What the environment says about who started this process.

use photon_core::{Error, Result, error};

use crate::nesting::Nesting;
use crate::pmi::descriptor::Descriptor;

/// Slurm numbers its own steps (batch, extern, interactive) from here up.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;

/// The way to the launcher.
#[derive(Debug, PartialEq)]
pub(crate) enum Launcher {
    Absent,
    Pmi,
    Pmix,
    /// One that started several ranks, and offers them neither protocol.
    Mute(Claim),
}

/// A launcher's word that this process is one of several ranks.
#[derive(Debug, PartialEq)]
pub(crate) struct Claim {
    variable: &'static str,
    value: usize,
    remedy: &'static str,
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Launcher {
    /// The nearest one.
    pub(crate) fn detect(nesting: &Nesting) -> Self {
        Self::read(&|name| nesting.variable(name), Descriptor::inherited().is_some())
    }

    fn read(env: Environment, has_link: bool) -> Self {
        let pmix = env("PMIX_NAMESPACE").is_some() && env("PMIX_RANK").is_some();
        // PMI comes first: Open MPI sets PMIx's variables for itself when it finds no launcher.
        if env("PMI_FD").is_some() && (has_link || !pmix) {
            Self::Pmi
        } else if pmix {
            Self::Pmix
        } else {
            Claim::read(env).map_or(Self::Absent, Self::Mute)
        }
    }
}

impl Claim {
    /// Asks the innermost launcher first: `mpirun` and `mpiexec` start their daemons with `srun`.
    fn read(env: Environment) -> Option<Self> {
        const PMI: &str = "Use a launcher that sets PMI_FD or offers PMIx (with PALS, set \
                           PALS_PMI=pmix; with MPICH's mpiexec, leave out -pmi-port)";
        const OPEN_MPI: &str = "Let the PMIX_* variables of mpirun through to the program";
        const SLURM: &str = "Start it with `srun --mpi=pmix` or `srun --mpi=pmi2`";
        const FLUX: &str = "Start it without `-o pmi=off`, or with `-o pmi=simple`";
        let number = |name| env(name)?.parse::<usize>().ok();
        let claim = |variable, remedy| Some(Self { variable, value: number(variable)?, remedy });
        // An allocation's shell has the job's size too, and sbatch even makes it task 0.
        let step = number("SLURM_STEP_ID").or(number("SLURM_STEPID"));
        let in_step = step
            .map_or(env("SLURM_STEP_NUM_TASKS").is_some(), |id| id < FIRST_SPECIAL_STEP)
            && env("SLURM_PTY_PORT").is_none();

        // `srun --mpi=cray_shasta` sets the variables of PALS, but takes none of its options.
        let pmi = claim("PMI_SIZE", if in_step && env("PMI_PORT").is_none() { SLURM } else { PMI });
        if let Some(size) = pmi.or(claim("OMPI_COMM_WORLD_SIZE", OPEN_MPI)) {
            return Some(size).filter(|size| size.value > 1);
        }
        if env("PMI_PORT").is_some() {
            return claim("PMI_ID", PMI);
        }
        if let Some(size) = env("FLUX_TASK_RANK").and(claim("FLUX_JOB_SIZE", FLUX)) {
            return Some(size).filter(|size| size.value > 1);
        }
        let tasks = claim("SLURM_STEP_NUM_TASKS", SLURM).or(claim("SLURM_NTASKS", SLURM));
        let ranks = [("SLURM_PROCID", SLURM), ("PMI_RANK", PMI), ("PALS_RANKID", PMI)];
        tasks.filter(|tasks| in_step && tasks.value > 1).or_else(|| {
            ranks
                .iter()
                .find_map(|&(name, remedy)| claim(name, remedy).filter(|rank| rank.value > 0))
        })
    }

    pub(crate) fn unreachable(&self) -> Error {
        let Self { variable, value, remedy } = self;
        error!(
            Bootstrap,
            "{variable}={value} says that this process is one of several ranks, but its launcher \
             offers neither PMI nor PMIx, so the ranks cannot find each other. {remedy}; on one \
             host, `photon run -n N` works too"
        )
    }
}

/// Refuses an MPI that did not understand the launcher, and so believes that it runs alone.
pub(crate) fn check_mpi_world(nesting: &Nesting, world_size: usize) -> Result<()> {
    match Claim::read(&|name| nesting.variable(name)) {
        Some(Claim { variable, value, .. }) if world_size == 1 => Err(error!(
            Bootstrap,
            "MPI_COMM_WORLD has 1 rank, but the launcher started several ({variable}={value}): \
             the launcher does not match the MPI library. Start the program with the mpiexec of \
             the MPI that it is linked to"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Launcher {
        let env = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Launcher::read(&env, variables.contains("PMI_FD=5"))
    }

    #[test]
    fn a_shell_that_holds_an_allocation_is_no_launcher() {
        for shell in [
            "",
            "SLURM_JOB_ID=7 SLURM_NTASKS=4",
            "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0",
            "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=4294967290",
            "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_PTY_PORT=4000",
            "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_STEP_ID=2",
            "PMI_RANK=0 PMI_SIZE=1",
            "FLUX_JOB_SIZE=1 FLUX_TASK_RANK=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4",
        ] {
            assert_eq!(read(shell), Launcher::Absent, "{shell}");
        }
    }

    #[test]
    fn several_ranks_without_a_protocol_are_explained() {
        for (variables, remedy) in [
            ("SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_PROCID=0", "--mpi=pmix"),
            ("SLURM_STEP_NUM_TASKS=2", "--mpi=pmix"),
            ("SLURM_NTASKS=2 SLURM_PROCID=1", "--mpi=pmix"),
            ("PMI_RANK=0 PMI_SIZE=2", "PALS_PMI=pmix"),
            ("PMI_RANK=0 PMI_SIZE=2 PALS_APID=7.0 SLURM_STEP_ID=0", "--mpi=pmix"),
            ("FLUX_JOB_SIZE=4 FLUX_TASK_RANK=0", "-o pmi=off"),
            ("FLUX_JOB_SIZE=4 FLUX_TASK_RANK=3 SLURM_STEP_NUM_TASKS=2", "-o pmi=off"),
            ("PMI_PORT=host:1 PMI_ID=0", "-pmi-port"),
            ("OMPI_COMM_WORLD_SIZE=2", "PMIX_*"),
        ] {
            let Launcher::Mute(claim) = read(variables) else { panic!("{variables}") };
            assert!(claim.unreachable().to_string().contains(remedy), "{variables}");
        }
    }

    #[test]
    fn an_open_link_goes_before_pmix_and_both_before_slurm() {
        let pmix = "SLURM_STEP_NUM_TASKS=8 PMIX_NAMESPACE=job PMIX_RANK=0";
        assert_eq!(read(pmix), Launcher::Pmix);
        assert_eq!(read(&format!("{pmix} PMI_FD=5")), Launcher::Pmi);
        assert_eq!(read(&format!("{pmix} PMI_FD=6")), Launcher::Pmix);
    }
}
