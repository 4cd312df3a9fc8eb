//! The conformance suite and the trials.

use std::cell::RefCell;

use photon_testkit::conformance::Target;
use photon_testkit::{conformance, trials};

use crate::daemon::{Daemon, behind, is_possible};

thread_local! {
    /// They end with the test.
    static DAEMONS: RefCell<Vec<Daemon>> = RefCell::default();
}

/// The ranks take turns at these `proxies`: `no`, `yes`, or the daemon `a` or `b`.
fn target(provider: &str, proxies: &[&str]) -> Option<Target> {
    is_possible().then_some(())?;
    let daemons = ["a", "b"].map(|name| proxies.contains(&name).then(|| Daemon::start(provider)));
    let prefix = |&proxy: &&str| match (proxy, &daemons) {
        ("a", [Some(daemon), _]) | ("b", [_, Some(daemon)]) => {
            behind(&daemon.door().to_string_lossy())
        }
        ("no", _) => vec!["env".into()],
        _ => behind(proxy),
    };
    let target = Target::processes("fabric").scale(0.02).through(proxies.iter().map(prefix));
    DAEMONS.with_borrow_mut(|all| all.extend(daemons.into_iter().flatten()));
    Some(target.env("PHOTON_FABRIC_PROVIDER", provider).env("PHOTON_PROXY", "no"))
}

conformance!(@test one_end, 4, target("", &["no", "a"]));
conformance!(@test both_ends, 4, target("", &["a", "b"]));
conformance!(@test through_a_neighbour, 4, target("", &["no", "yes", "yes", "yes"]).map(|it| it.only(&["put::", "departures::"])));
// This provider keeps no order, so the job does without immediates.
conformance!(@test without_notices, 4, target("sockets", &["no", "a", "a"]).map(|it| it.only(&["put::", "get::"])));

trials!(#[ignore = "the_trials_pass runs it"] one_end_trials, target("", &["no", "a", "a"]), without descriptors);
trials!(
    #[ignore = "the_trials_pass runs it"]
    both_ends_trials,
    target("", &["a", "b"])
);

/// Most of a trial is waiting, so many run side by side.
#[test]
fn the_trials_pass() {
    let mut all = std::process::Command::new(std::env::current_exe().unwrap());
    let output = all.args(["--ignored", "--test-threads", "6", "_trials::"]).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && !out.contains(" 0 passed"), "{out}{err}");
}
