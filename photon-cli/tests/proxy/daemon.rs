//! A `photon proxy` for one test.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Running, has_libfabric, photon, start};

/// What starts a program without a network.
pub const ISOLATED: [&str; 4] = ["unshare", "--user", "--map-root-user", "--net"];

/// Whether these tests can run here; in CI they must.
pub fn is_possible() -> bool {
    let status = Command::new(ISOLATED[0]).args(&ISOLATED[1..]).arg("true").status();
    let allowed = status.is_ok_and(|status| status.success());
    if !allowed {
        photon_testkit::missing("user namespaces");
    }
    allowed && has_libfabric()
}

pub struct Daemon {
    pub process: Running,
    pub folder: TempDir,
}

impl Daemon {
    /// Returns once it listens.
    pub fn start(provider: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = photon("proxy --backend fabric");
        command.arg(folder.path().join("door")).env("PHOTON_FABRIC_PROVIDER", provider);
        let mut process = start(&mut command);
        assert!(process.line().contains("PHOTON_PROXY="));
        Self { process, folder }
    }

    pub fn door(&self) -> PathBuf {
        self.folder.path().join("door")
    }
}

/// The words that start a rank with no network and this `proxy`.
pub fn behind(proxy: &str) -> Vec<String> {
    let setting = ["env".to_owned(), format!("PHOTON_PROXY={proxy}")];
    ISOLATED.map(str::to_owned).into_iter().chain(setting).collect()
}
