//! What only the uDAPL backend does.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use photon::{Config, Photon};
use photon_core::backend::{Report, Write};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::rig::{Rig, context};

/// Sends standard output to `file` from here on.
fn redirect(file: &impl AsRawFd) {
    // SAFETY: a null stream means all of C's, and descriptor 1 stays open.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        assert_eq!(libc::dup2(file.as_raw_fd(), 1), 1);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn attributes_are_fixed_and_the_librarys_counters_are_given_or_said_to_be_missing() {
    let photon = Photon::init(Config::from_env().unwrap()).unwrap();
    let attributes = photon.attributes();
    let value = |name| Some(&*attributes.iter().find(|found| found.name == name)?.value);
    let missing = value("adapter_counters") == Some("not available: DAT_NOT_IMPLEMENTED");
    assert!(missing != value("adapter_pz_create").is_some(), "{attributes:?}");
    let error = photon.set_attribute("send_depth", "4").unwrap_err().to_string();
    assert!(error.contains("send_depth is fixed"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_settings_choose_how_a_target_learns_of_a_put() {
    for (extensions, shared, notice) in
        [("yes", "no", "immediate"), ("no", "yes", "message"), ("no", "no", "none")]
    {
        let changes =
            [("PHOTON_DAPL_EXTENSIONS", extensions), ("PHOTON_DAPL_SHARED_RECEIVES", shared)];
        assert_eq!(Rig::new(1, &changes).0[0].attribute("notice"), notice);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_provider_prints_nothing_and_its_sockets_keep_to_loopback_on_one_host() {
    let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
    let before = std::io::stdout().as_fd().try_clone_to_owned().unwrap();
    redirect(&output);
    let mut rig = Rig::new(2, &[]);
    rig.introduce(0, 1);
    let mut write = Write { report: Report::Delivered(1), ..rig.copy(0, 1, 1) };
    write.to.key[0] ^= 0x55;
    rig.write(0, write);
    rig.run_until(|sides| !sides[0].lost.is_empty());
    let listening = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let [adapter, address] = ["adapter", "address"].map(|name| rig.0[0].attribute(name));
    drop(rig);
    redirect(&before);
    assert_eq!(output.metadata().unwrap().len(), 0);
    if adapter == "ofa-v2-scm" {
        assert_eq!(address, "127.0.0.1");
        assert!(listening.lines().skip(1).all(|line| line.contains(": 0100007F:")), "{listening}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_survey_says_whether_there_are_datagrams_and_why_not() {
    for extensions in ["yes", "no"] {
        let changes = [("PHOTON_DAPL_EXTENSIONS", extensions)];
        let survey = photon_backend_dapl::survey(&context(0, 1, &changes).settings).unwrap();
        let said = &survey[0].attributes.iter().find(|it| it.name == "datagrams").unwrap().value;
        let side = &mut Rig::new(1, &changes).0[0];
        let has_them = side.backend.datagrams().is_usable();
        assert_eq!(side.port.datagrams().is_some(), has_them);
        let reason = if extensions == "yes" { "UD extension" } else { "PHOTON_DAPL_EXTENSIONS" };
        assert_eq!(said.starts_with("none") && said.contains(reason), !has_them, "{said}");
    }
}
