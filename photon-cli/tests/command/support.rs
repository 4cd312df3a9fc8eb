//! Running commands under a time limit.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub const PHOTON: &str = env!("CARGO_BIN_EXE_photon");
const LIMIT: Duration = Duration::from_secs(90);

/// `words`, split at spaces, with none of the caller's settings or launcher variables.
pub fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    for (name, _) in std::env::vars_os() {
        let ours = |prefix| name.to_string_lossy().starts_with(prefix);
        if ["PHOTON_", "PMI", "OMPI_", "SLURM_"].into_iter().any(ours) {
            command.env_remove(name);
        }
    }
    command.envs([("UCX_NET_DEVICES", "lo"), ("UCX_TLS", "self,sm"), ("FI_TCP_IFACE", "lo")]);
    command
}

pub fn photon(words: &str) -> Command {
    command(PHOTON, words)
}

/// `photon run` with the calling test as its program, which then finds that it [`is_rank`].
pub fn as_ranks(options: &str) -> Command {
    let mut command = photon(&format!("run {options}"));
    let test = std::thread::current().name().unwrap().to_owned();
    command.arg(std::env::current_exe().unwrap()).args([
        &test,
        "--exact",
        "--nocapture",
        "--quiet",
    ]);
    command.env("TEST_IS_RANK", "1");
    command
}

pub fn is_rank() -> bool {
    std::env::var_os("TEST_IS_RANK").is_some()
}

/// Whether `program` is installed; in CI it must be.
pub fn installed(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        photon_testkit::missing(program);
    }
    found
}

/// Whether a job starts on libfabric; in CI it must.
pub fn has_libfabric() -> bool {
    let info = finish(&mut photon("info --json --backend fabric")).success();
    let info: serde_json::Value = info.parse().unwrap();
    let found = !info["routes"]["same_host"].is_null();
    if !found {
        photon_testkit::missing(&format!("libfabric: {}", info["warnings"]));
    }
    found
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn fails(&self, code: i32, message: &str) {
        assert!(self.code == Some(code) && self.err.contains(message), "{self:#?}");
    }
}

pub struct Running {
    child: Child,
    out: Option<BufReader<ChildStdout>>,
}

pub fn start(command: &mut Command) -> Running {
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    Running { out: child.stdout.take().map(BufReader::new), child }
}

pub fn finish(command: &mut Command) -> Outcome {
    start(command).finish()
}

impl Running {
    pub fn line(&mut self) -> String {
        self.out.as_mut().unwrap().lines().next().unwrap().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the end of the output, which proves that no process that inherited it is left.
    pub fn finish(mut self) -> Outcome {
        fn collect(mut from: impl Read + Send + 'static) -> std::thread::JoinHandle<String> {
            std::thread::spawn(move || std::io::read_to_string(&mut from).unwrap())
        }
        let out = collect(self.out.take().unwrap());
        let (err, began) = (collect(self.child.stderr.take().unwrap()), Instant::now());
        while !(out.is_finished() && err.is_finished()) {
            assert!(began.elapsed() < LIMIT, "the command, or a process of it, does not end");
            std::thread::sleep(Duration::from_millis(5));
        }
        let code = self.child.wait().unwrap().code();
        Outcome { code, out: out.join().unwrap(), err: err.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
