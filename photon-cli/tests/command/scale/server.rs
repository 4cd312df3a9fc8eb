//! A launcher that counts. It allows no more than PMI-1 does: a key is put once and is seen after the next
//! barrier, and a rank that is in a barrier gets no answer.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Barrier, Mutex};

use photon_bootstrap::line::Lines;

/// What one rank has asked for. Gets after the second barrier are only in `fetched`.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub requests: usize,
    pub barriers: usize,
    pub gets: usize,
    /// The ranks whose keys those were.
    pub fetched: Vec<usize>,
    /// Both ways.
    pub bytes: usize,
    /// Of the keys and values that it put, which a launcher copies to every host.
    pub bytes_put: usize,
}

pub struct Server {
    size: usize,
    barrier: Barrier,
    /// Each with the number of barriers before its put.
    pub values: Mutex<HashMap<String, (usize, String)>>,
    /// Whether it answers no get after the second barrier.
    falls_silent: bool,
}

/// One rank's process and line.
pub struct Client(Child, Arc<Mutex<Counts>>);

impl Server {
    pub fn new(size: usize, falls_silent: bool) -> Arc<Self> {
        let (barrier, values) = (Barrier::new(size), Mutex::default());
        Arc::new(Self { size, barrier, values, falls_silent })
    }

    /// A rank's end of a new line.
    pub fn admit(self: &Arc<Self>) -> (UnixStream, Arc<Mutex<Counts>>) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (server, counts) = (self.clone(), Arc::<Mutex<Counts>>::default());
        let shared = counts.clone();
        std::thread::spawn(move || server.serve(&ours, &shared));
        (theirs, counts)
    }

    /// Its errors go to this process's.
    pub fn start(self: &Arc<Self>, rank: usize, mut command: Command) -> Client {
        let (line, counts) = self.admit();
        command.env("PMI_RANK", rank.to_string()).env("PMI_SIZE", self.size.to_string());
        command.env("PMI_FD", "0").stdin(OwnedFd::from(line)).stdout(Stdio::null());
        Client(command.spawn().unwrap(), counts)
    }

    fn serve(&self, mut line: &UnixStream, counts: &Mutex<Counts>) {
        for text in BufReader::new(line).lines().map_while(Result::ok) {
            let mut lines = Lines::default();
            lines.push(format!("{text}\n").as_bytes());
            let request = lines.pop().unwrap().unwrap();
            let [key, value] = ["key", "value"].map(|name| request.get(name).unwrap_or_default());
            let mut now = counts.lock().unwrap().clone();
            let reply = match request.command() {
                "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
                "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
                "get_my_kvsname" => "my_kvsname kvsname=counted".into(),
                "put" => {
                    now.bytes_put += key.len() + value.len();
                    let entry = (now.barriers, value.to_owned());
                    let old = self.values.lock().unwrap().insert(key.into(), entry);
                    format!("put_result rc={}", -i32::from(old.is_some()))
                }
                "barrier_in" => {
                    now.barriers += 1;
                    self.barrier.wait();
                    "barrier_out".into()
                }
                "get" if self.falls_silent && now.barriers == 2 => continue,
                "get" => match self.values.lock().unwrap().get(key) {
                    Some((before, value)) if *before < now.barriers => {
                        format!("get_result rc=0 value={value}")
                    }
                    _ => "get_result rc=-1".into(),
                },
                "finalize" => "finalize_ack".into(),
                _ => "error rc=-1".into(),
            };
            let reply = format!("cmd={reply}\n");
            if request.command() == "get" && now.barriers == 2 {
                now.fetched.push(key.split('-').nth(2).unwrap().parse().unwrap());
            } else {
                now.requests += 1;
                now.gets += usize::from(request.command() == "get");
                now.bytes += text.len() + 1 + reply.len();
            }
            *counts.lock().unwrap() = now;
            let _ = line.write_all(reply.as_bytes());
        }
    }
}

/// Waits for ranks that end by themselves, and must all succeed.
pub fn finish(clients: Vec<Client>) -> Vec<Counts> {
    let end = |Client(mut child, counts): Client| (child.wait().unwrap(), counts);
    let ends: Vec<_> = clients.into_iter().map(end).collect();
    let failed: Vec<_> =
        ends.iter().map(|end| end.0).enumerate().filter(|end| !end.1.success()).collect();
    assert!(failed.is_empty(), "{failed:?}");
    ends.into_iter().map(|(_, counts)| counts.lock().unwrap().clone()).collect()
}
