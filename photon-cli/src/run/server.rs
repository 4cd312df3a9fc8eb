//! The PMI server: enough of PMI-1 for MPICH, and the allgather that [`PHOTON_RUN`] describes.

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use photon_bootstrap::line::{Line, Lines, PHOTON_RUN};
use rustix::event::{PollFd, PollFlags};

/// The most absent ranks that a timeout's message lists.
const ABSENT_LISTED: usize = 16;

pub(super) struct Server {
    size: usize,
    clients: Vec<Client>,
    values: HashMap<String, String>,
    /// How many clients have a `wait`.
    waiting: usize,
    /// Whether any client has `exited`.
    bereaved: bool,
    /// A rank that asked to end the job, with the status that it gave.
    pub(super) abort: Option<(usize, u8)>,
}

#[derive(Default)]
struct Client {
    socket: Option<UnixStream>,
    requests: Lines,
    replies: VecDeque<Rc<str>>,
    /// How much of the first reply has been sent.
    sent: usize,
    wait: Option<Wait>,
    exited: bool,
}

enum Wait {
    Barrier,
    Allgather(String),
}

impl Client {
    fn reply(&mut self, lines: impl Into<Rc<str>>) {
        self.replies.push_back(lines.into());
        self.flush();
    }

    fn flush(&mut self) {
        while let Some(reply) = self.replies.front() {
            match self.socket.as_mut().map(|socket| socket.write(&reply.as_bytes()[self.sent..])) {
                Some(Ok(len)) if self.sent + len < reply.len() => self.sent += len,
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return,
                _ => {
                    self.replies.pop_front();
                    self.sent = 0;
                }
            }
        }
    }

    fn receive(&mut self) {
        let mut buffer = [0; 16384];
        match self.socket.as_mut().map(|socket| socket.read(&mut buffer)) {
            Some(Ok(len @ 1..)) => self.requests.push(&buffer[..len]),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.socket = None,
        }
    }
}

impl Server {
    pub(super) fn new(size: usize) -> Self {
        let on_one_host = ("PMI_process_mapping".to_owned(), format!("(vector,(0,1,{size}))"));
        let values = HashMap::from([on_one_host]);
        Self { size, clients: Vec::new(), values, waiting: 0, bereaved: false, abort: None }
    }

    /// Adds the next rank.
    pub(super) fn admit(&mut self, socket: UnixStream) {
        self.clients.push(Client { socket: Some(socket), ..Client::default() });
    }

    /// What to wait for before [`serve`](Self::serve). A rank is not heard until it has listened.
    pub(super) fn interests(&self) -> impl Iterator<Item = (usize, PollFd<'_>)> {
        self.clients.iter().enumerate().filter_map(|(rank, client)| {
            let flags = if client.replies.is_empty() { PollFlags::IN } else { PollFlags::OUT };
            Some((rank, PollFd::new(client.socket.as_ref()?, flags)))
        })
    }

    pub(super) fn serve(&mut self, rank: usize) {
        self.clients[rank].flush();
        self.clients[rank].receive();
        loop {
            match self.clients[rank].requests.pop() {
                Ok(Some(request)) => self.answer(rank, &request),
                Ok(None) => return,
                Err(_) => return self.clients[rank].socket = None,
            }
        }
    }

    /// Notes that a rank's process has ended, so that nobody waits for it.
    pub(super) fn exited(&mut self, rank: usize) {
        self.serve(rank);
        self.clients[rank].exited = true;
        self.bereaved = true;
        self.settle();
    }

    fn answer(&mut self, rank: usize, request: &Line) {
        let field = |name| request.get(name).unwrap_or_default();
        let reply = match request.command() {
            "init" => {
                let code = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={}", self.size),
            "get_my_kvsname" => format!("my_kvsname kvsname={PHOTON_RUN}{}", std::process::id()),
            "put" => {
                self.values.insert(field("key").into(), field("value").into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "get_absent" => {
                let ranks: Vec<_> =
                    self.absent().take(ABSENT_LISTED).map(|r| r.to_string()).collect();
                format!("absent ranks={}", ranks.join(","))
            }
            // The link stays open, for the next program of a rank that is a script.
            "finalize" => "finalize_ack".into(),
            "barrier_in" => return self.enter(rank, Wait::Barrier),
            "allgather" => return self.enter(rank, Wait::Allgather(field("value").into())),
            "abort" => {
                let code = field("exitcode").parse::<i32>().map_or(1, |code| code as u8);
                return self.abort = Some((rank, code.max(1)));
            }
            _ => "error rc=-1 msg=photon_run_does_not_serve_this_command".into(),
        };
        self.clients[rank].reply(format!("cmd={reply}\n"));
    }

    fn absent(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.clients.get(rank).is_none_or(|c| c.wait.is_none()))
    }

    fn enter(&mut self, rank: usize, wait: Wait) {
        self.waiting += usize::from(self.clients[rank].wait.replace(wait).is_none());
        self.settle();
    }

    /// Answers those who wait, once all have come or one never can.
    fn settle(&mut self) {
        let lost = |client: &Client| client.exited && client.wait.is_none();
        let gone = self.bereaved.then(|| self.clients.iter().position(lost)).flatten();
        let (barrier, blocks): (String, String) = match gone {
            Some(rank) => {
                ("cmd=barrier_out rc=-1\n".into(), format!("cmd=block rc=-1 gone={rank}\n"))
            }
            None if self.waiting < self.size => return,
            None => {
                let block = |client: &Client| match &client.wait {
                    Some(Wait::Allgather(value)) => format!("cmd=block value={value}\n"),
                    _ => "cmd=block rc=-1 msg=a_rank_is_in_a_barrier_instead\n".into(),
                };
                ("cmd=barrier_out\n".into(), self.clients.iter().map(block).collect())
            }
        };
        let (barrier, blocks) = (Rc::<str>::from(barrier), Rc::<str>::from(blocks));
        self.waiting = 0;
        for client in &mut self.clients {
            match client.wait.take() {
                Some(Wait::Barrier) => client.reply(barrier.clone()),
                Some(Wait::Allgather(_)) => client.reply(blocks.clone()),
                None => {}
            }
        }
    }
}
