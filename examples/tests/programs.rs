//! Every program runs under a real launcher, on shared memory and on libfabric over loopback.

use std::path::Path;
use std::process::{Command, Output};

use photon::{Bootstrap, Config, ErrorKind, Photon};
use photon_testkit::missing;

const RING: &str = env!("CARGO_BIN_EXE_ring");
const HYDRA: &[&str] = &["mpiexec.mpich", "-launcher", "fork", "-iface", "lo"];
/// Keeps every library on loopback, and Open MPI from spinning where ranks outnumber CPUs.
const ENVIRONMENT: [(&str, &str); 7] = [
    ("FI_TCP_IFACE", "lo"),
    ("UCX_NET_DEVICES", "lo"),
    ("UCX_TLS", "self,sm"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
];

/// Runs `words` under a time limit, and returns what it printed if it is installed.
fn launch(words: &[&str], settings: &[(&str, &str)]) -> Option<(String, String)> {
    launch_for_status(words, settings, 0)
}

fn launch_for_status(
    words: &[&str],
    settings: &[(&str, &str)],
    wanted: i32,
) -> Option<(String, String)> {
    if Command::new(words[0]).arg("--version").output().is_err() {
        missing(&format!("{} (`cargo test --workspace` builds the photon command)", words[0]));
        return None;
    }
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "90"]).args(words);
    for (name, _) in std::env::vars_os() {
        let ours = |prefix| name.to_string_lossy().starts_with(prefix);
        if ["PHOTON_", "PMI", "OMPI_", "SLURM_"].into_iter().any(ours) {
            command.env_remove(name);
        }
    }
    let Output { status, stdout, stderr } =
        command.envs(ENVIRONMENT).envs(settings.iter().copied()).output().unwrap();
    let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.code() == Some(wanted), "{words:?} with {settings:?}: {status}\n{out}{err}");
    Some((out, err))
}

fn photon_command() -> String {
    Path::new(RING).with_file_name("photon").display().to_string()
}

fn has_libfabric() -> bool {
    let alone = Bootstrap::custom(0, 1, |mine, all| {
        all.copy_from_slice(mine);
        Ok(())
    });
    match Photon::init_with(Config::new().backend("fabric"), alone) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            missing(&format!("libfabric: {error}"));
            false
        }
        outcome => outcome.unwrap().finalize().is_ok(),
    }
}

fn backends() -> impl Iterator<Item = &'static str> {
    ["shm", "fabric"].into_iter().filter(|&name| name == "shm" || has_libfabric())
}

/// Checks that a job prints `wanted` on each backend.
fn check(launcher: &[&str], ranks: &str, program: &[&str], wanted: &str) {
    let words = [launcher, &["-n", ranks], program].concat();
    for backend in backends() {
        let Some((out, _)) = launch(&words, &[("PHOTON_BACKEND", backend)]) else { return };
        assert!(out.contains(wanted) && out.contains(&format!(", on {backend}\n")), "{out}");
    }
}

fn check_under_photon_run(ranks: &str, program: &[&str], wanted: &str) {
    check(&[&photon_command(), "run"], ranks, program, wanted);
}

#[test]
fn the_token_goes_round_8_ranks_under_photon_run() {
    check_under_photon_run("8", &[RING], "800 hops round 8 ranks");
}

#[test]
fn the_token_goes_round_8_ranks_under_mpich() {
    check(HYDRA, "8", &[RING], "800 hops round 8 ranks");
}

#[test]
fn counters_are_printed_at_the_end_only_on_request() {
    let words = [&photon_command(), "run", "-n", "2", RING];
    let Some((_, err)) = launch(&words, &[("PHOTON_COUNTERS", "yes")]) else { return };
    for line in ["rank 0 endpoint 0: puts=100 ", "rank 1 endpoint 0 peer 0: puts=100 "] {
        assert!(err.contains(line), "{err}");
    }
    assert_eq!(launch(&words, &[]).unwrap().1, "");
}

#[test]
fn tasks_count_the_tree() {
    let program = env!("CARGO_BIN_EXE_tasks");
    check_under_photon_run("3", &[program], "3 ranks count 4842 nodes, one counts 4842");
}

#[test]
fn gups_makes_no_errors() {
    check_under_photon_run("3", &[env!("CARGO_BIN_EXE_gups"), "4096"], "49152 updates, 0 errors");
}

#[test]
fn the_solver_restarts_from_its_neighbours_checkpoints() {
    const KILLED: i32 = 128 + 9;
    let job = [&photon_command(), "run", "--keep-going", "-n", "5", env!("CARGO_BIN_EXE_restart")];
    let runs: [(&[&str], _, _); 3] = [
        (&[], 0, "[0, 1, 2, 3, 4]"),
        (&["2@170"], KILLED, "[0, 1, 3, 4]"),
        (&["0@149", "3@149", "1@399"], KILLED, "[2, 4]"),
    ];
    for (backend, (deaths, status, survivors)) in
        backends().flat_map(|it| runs.map(|run| (it, run)))
    {
        let settings = [("PHOTON_BACKEND", backend), ("PHOTON_TIMEOUT", "5s")];
        let Some((out, err)) = launch_for_status(&[&job, deaths].concat(), &settings, status)
        else {
            return;
        };
        let wanted =
            format!("the ranks {survivors} have the answer that one gets alone, on {backend}\n");
        assert!(out == wanted && !err.contains("panicked"), "{out}{err}");
    }
}

#[test]
fn the_stencil_agrees_with_its_mpi_twin() {
    #[cfg(not(feature = "mpi"))]
    missing("the feature mpi");
    #[cfg(feature = "mpi")]
    {
        let open_mpi = photon::mpi::environment::library_version().unwrap().contains("Open MPI");
        let mpirun = ["mpirun.openmpi", "--oversubscribe", "--allow-run-as-root"];
        let program = [env!("CARGO_BIN_EXE_stencil"), "40"];
        check(if open_mpi { &mpirun } else { HYDRA }, "3", &program, "40 steps agree bit for bit");
    }
}

#[test]
fn the_async_service_answers_every_request() {
    #[cfg(not(feature = "tokio"))]
    missing("the feature tokio");
    #[cfg(feature = "tokio")]
    check_under_photon_run("3", &[env!("CARGO_BIN_EXE_async-service")], "1200 replies are right");
}

#[test]
fn the_guide_quotes_the_programs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let read = |path: &Path| std::fs::read_to_string(path).unwrap();
    let programs = root.join("src/bin").read_dir().unwrap();
    let sources: Vec<_> = programs.map(|entry| squeeze(&read(&entry.unwrap().path()))).collect();
    let guide = read(&root.join("../docs/guide.md")) + &read(&root.join("../docs/recovery.md"));
    let snippets = guide.split("```rust").skip(1).flat_map(|rest| rest.split("```").next());
    let (quoted, stale): (Vec<_>, Vec<_>) =
        snippets.partition(|snippet| sources.iter().any(|text| text.contains(&squeeze(snippet))));
    assert!(stale.is_empty() && !quoted.is_empty(), "no program has these: {stale:#?}");
}
