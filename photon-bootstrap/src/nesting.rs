//! Tells the variables of the nearest launcher from those that outer ones have left.

use crate::ancestry::Ancestor;
use crate::pmi::descriptor::Descriptor;

/// One way of starting ranks.
struct Protocol {
    /// The variables that tell one launch from another. The first is always set.
    marks: &'static [&'static str],
    /// How the names of all its variables start.
    prefixes: &'static [&'static str],
}

const PROTOCOLS: [Protocol; 6] = [
    Protocol {
        marks: &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
        prefixes: &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
    },
    Protocol { marks: &["PMI_PORT"], prefixes: &["PMI_PORT", "PMI_ID"] },
    Protocol { marks: &["PMIX_NAMESPACE"], prefixes: &["PMIX_", "OMPI_"] },
    Protocol { marks: &["SLURM_STEP_ID", "SLURM_JOB_ID"], prefixes: &["SLURM_"] },
    Protocol { marks: &["PALS_APID"], prefixes: &["PALS_", "PMI_RANK", "PMI_SIZE"] },
    Protocol { marks: &["FLUX_JOB_ID"], prefixes: &["FLUX_"] },
];

/// The value of a variable that is set and not blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Where this process stands below its nearest launcher.
#[derive(Default)]
pub(crate) struct Nesting {
    /// This process and its ancestors, up to the one that the launcher started.
    line: Vec<Ancestor>,
    /// `None` if `/proc` does not show it, or nothing speaks of one.
    launcher: Option<Ancestor>,
    /// The prefixes of the variables that the launcher has set.
    fresh: Vec<&'static str>,
}

impl Nesting {
    pub(crate) fn find() -> Self {
        let is_set = |protocol: &&Protocol| variable(protocol.marks[0]).is_some();
        let mut present: Vec<_> = PROTOCOLS.iter().filter(is_set).collect();
        let mut ancestors = (!present.is_empty()).then(Ancestor::line).into_iter().flatten();
        let Some(own) = ancestors.next() else { return Self::default() };
        // An MPI that finds no launcher sets variables for itself.
        present.retain(|protocol| own.shares(protocol.marks[0]));
        if present.is_empty() {
            return Self::default();
        }
        // Two PMI launchers may give the same numbers, but not the same socket.
        let server = Descriptor::inherited().and_then(Descriptor::server);
        let mut line = vec![own];
        for ancestor in ancestors {
            let is_fresh = |protocol: &&&Protocol| {
                protocol.marks[0] == "PMI_FD" && server == Some(ancestor.id())
                    || !protocol.marks.iter().all(|mark| ancestor.shares(mark))
            };
            let fresh = present.iter().filter(is_fresh).flat_map(|protocol| protocol.prefixes);
            let fresh: Vec<_> = fresh.copied().collect();
            if !fresh.is_empty() {
                return Self { line, launcher: Some(ancestor), fresh };
            }
            line.push(ancestor);
        }
        Self::default()
    }

    /// The value of a variable, unless it is an outer launcher's.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        let is_outer = match &self.launcher {
            None => false,
            Some(launcher) if launcher.name().starts_with("slurmstepd") => !is_of_step(name),
            Some(launcher) => {
                launcher.shares(name) && !self.fresh.iter().any(|prefix| name.starts_with(prefix))
            }
        };
        variable(name).filter(|_| !is_outer)
    }

    /// The programs through which the launcher has started this one, the nearest first.
    pub(crate) fn parents(&self) -> impl Iterator<Item = &Ancestor> {
        self.line.iter().skip_while(|process| process.is_fork()).skip(1)
    }
}

/// Whether Slurm has set the variable for this step. `srun` sends its own environment along, which
/// no ancestor on the node shows.
fn is_of_step(name: &str) -> bool {
    if name.starts_with("PMIX_") {
        // It is `slurm.pmix.JOB.STEP`.
        let step = format!(".{}", variable("SLURM_STEP_ID").unwrap_or_default());
        variable("PMIX_NAMESPACE").is_some_and(|it| it.starts_with("slurm.") && it.ends_with(&step))
    } else {
        name.starts_with("SLURM_") || PROTOCOLS[0].marks.contains(&name) && has_pmi()
    }
}

/// Whether the step has a link, or had one until somebody closed it.
fn has_pmi() -> bool {
    let step = variable("SLURM_JOB_ID").zip(variable("SLURM_STEP_ID"));
    Descriptor::inherited().is_some()
        || step.is_some_and(|(job, step)| variable("PMI_JOBID") == Some(format!("{job}.{step}")))
}
