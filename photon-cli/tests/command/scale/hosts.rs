//! Hosts made of network namespaces, on one bridge. They touch no interface of the machine.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::support::command;

/// A process that keeps the namespaces until its input closes.
pub struct Hosts(Child);

impl Hosts {
    /// Each host also runs the script `changes`, and has an address that all the others have too.
    pub fn new(count: usize, changes: &str) -> Option<Self> {
        let script = format!(
            r#"PATH=$PATH:/usr/sbin:/sbin; mount -t tmpfs none /run
            ip link add switch up type bridge
            for n in $(seq {count}); do
                touch /run/$n; unshare --net=/run/$n true
                ip link add port$n up master switch type veth peer name wire netns /run/$n
                nsenter --net=/run/$n sh -ec "ip link set lo up; ip link set wire up
                    ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
                    ip address add 10.9.0.$n/24 dev wire; {changes}"
            done
            for n in $(seq {count}); do
                timeout 20 nsenter --net=/run/$n sh -c 'until ip link show wire | grep -q "state UP"; do sleep 0.01; done'
            done
            echo; exec cat"#
        );
        let mut unshare = command("unshare", "--user --map-root-user --net --mount sh -ec");
        let child = unshare.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let is_ready = |it: &mut Self| it.0.stdout.take().unwrap().read_exact(&mut [0]).is_ok();
        let hosts = child.ok().map(Self).take_if(is_ready);
        if hosts.is_none() {
            photon_testkit::missing("hosts made from namespaces");
        }
        hosts
    }

    /// What runs a program on a host.
    pub fn on(&self, host: usize) -> Command {
        let (id, n) = (self.0.id(), host + 1);
        let words = format!("--preserve-credentials -U -t {id} --net=/proc/{id}/root/run/{n}");
        let mut nsenter = command("nsenter", &words);
        // These hosts have only their own links.
        for provider in ["TCP", "NET", "SOCKETS"] {
            nsenter.env_remove(format!("FI_{provider}_IFACE"));
        }
        nsenter
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
