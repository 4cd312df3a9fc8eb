//! PMI-1 on the wire, which MPICH's `mpiexec`, `srun --mpi=pmi2`, Flux and `photon run` serve.

pub(crate) mod descriptor;
pub mod line;
mod link;

use std::os::fd::RawFd;
use std::time::Duration;

use photon_core::{Error, Result, error};

use crate::collective::loaded::{mpi_is_loaded, mpi_is_running};
use crate::{check_place, has_exited, nesting, never_arrived, session};
use line::{Line, PHOTON_RUN};
use link::{Link, expect};

/// Bytes in one value. In hex, with its key, this fits the 1024-byte lines of Slurm's server.
const CHUNK: usize = 400;
/// Room in a value for the block's length, a colon and the server's terminator.
const VALUE_OVERHEAD: usize = 10;
/// How long a courtesy, such as a goodbye, may hold the process up.
const COURTESY: Duration = Duration::from_secs(2);

pub(crate) struct Client {
    link: Link,
    rank: usize,
    size: usize,
    space: String,
    chunk: usize,
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T> {
    let value = nesting::variable(name).unwrap_or_default();
    value.parse().map_err(|_| {
        error!(Bootstrap, "{name} is \"{value}\", but a PMI launcher sets it to a number")
    })
}

fn damaged(rank: usize) -> Error {
    error!(Bootstrap, "the launcher returned damaged data for rank {rank}").with_peer(rank)
}

fn decode(line: &Line, rank: usize) -> Result<Vec<u8>> {
    line.get("value").and_then(|digits| hex::decode(digits).ok()).ok_or_else(|| damaged(rank))
}

/// One exchange with the launcher behind `descriptor`, outside any session. It is for the fuzzers.
pub fn exchange_once(descriptor: RawFd, (rank, size): (usize, usize)) -> Result<Vec<Vec<u8>>> {
    let timeout = Duration::from_millis(5);
    let mut client = Client::greet(Link::open(descriptor, timeout)?, rank, size)?;
    session::Client::allgather(&mut client, 0, b"own", timeout)
}

impl Client {
    fn greet(mut link: Link, rank: usize, size: usize) -> Result<Self> {
        link.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let maxes = link.ask("cmd=get_maxes", "maxes")?;
        let longest = maxes.get("vallen_max").and_then(|text| text.parse::<usize>().ok());
        let chunk = longest.map_or(CHUNK, |len| len.saturating_sub(VALUE_OVERHEAD) / 2);
        let name = link.ask("cmd=get_my_kvsname", "my_kvsname")?;
        let space = name.get("kvsname").unwrap_or_default().to_owned();
        Ok(Self { link, rank, size, space, chunk: chunk.clamp(1, CHUNK) })
    }

    /// One request and one answer, where the standard commands need a round trip per rank.
    fn gather_at_once(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.link.send(&format!("cmd=allgather value={}", hex::encode(mine)))?;
        let mut blocks = Vec::with_capacity(self.size);
        for rank in 0..self.size {
            let Some(line) = self.link.receive()? else { return Err(self.name_the_absent()) };
            if let Some(gone) = line.get("gone").and_then(|rank| rank.parse().ok()) {
                return Err(has_exited(gone));
            }
            blocks.push(decode(&expect(line, "block")?, rank)?);
        }
        Ok(blocks)
    }

    fn name_the_absent(&mut self) -> Error {
        let timeout = std::mem::replace(&mut self.link.timeout, COURTESY);
        let reply = self.link.ask("cmd=get_absent", "absent").ok();
        let absent = match reply.as_ref().and_then(|line| line.get("ranks")) {
            Some(ranks) if ranks.contains(',') => format!("ranks {}", ranks.replace(',', ", ")),
            Some(rank) if !rank.is_empty() => format!("rank {rank}"),
            _ => "another rank".to_owned(),
        };
        never_arrived(self.rank, self.size, &absent, timeout)
    }

    fn key(&self, round: u64, rank: usize, part: usize) -> String {
        format!("kvsname={} key=photon-{round}-{rank}-{part}", self.space)
    }
}

/// Requests go one at a time: Slurm's server takes whatever one read returns for one command.
impl session::Client for Client {
    const NAME: &str = "pmi";
    const SHARES_LINE: bool = true;

    fn session() -> &'static session::Slot<Self> {
        static SESSION: session::Slot<Client> = session::Slot::new(None);
        &SESSION
    }

    fn connect(timeout: Duration) -> Result<Self> {
        let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        check_place(rank, size)?;
        Self::greet(Link::open(number("PMI_FD")?, timeout)?, rank, size)
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn gathers_at_once(&self) -> bool {
        self.space.starts_with(PHOTON_RUN)
    }

    /// A reply goes to whichever client reads first, and `MPI_Finalize` closes the line.
    fn is_contested() -> bool {
        mpi_is_loaded()
    }

    fn put(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<()> {
        self.link.timeout = timeout;
        let mut chunks = mine.chunks(self.chunk).map(hex::encode);
        let first = format!("{}:{}", mine.len(), chunks.next().unwrap_or_default());
        for (part, value) in std::iter::once(first).chain(chunks).enumerate() {
            let request = format!("cmd=put {} value={value}", self.key(round, self.rank, part));
            self.link.ask(&request, "put_result")?;
        }
        self.link.send("cmd=barrier_in")?;
        let late = || never_arrived(self.rank, self.size, "another rank", timeout);
        expect(self.link.receive()?.ok_or_else(late)?, "barrier_out").map(drop)
    }

    fn get(&mut self, round: u64, rank: usize, timeout: Duration) -> Result<Vec<u8>> {
        self.link.timeout = timeout;
        let chunk = self.chunk;
        let mut get = |part| {
            let request = format!("cmd=get {}", self.key(round, rank, part));
            self.link.ask(&request, "get_result")
        };
        let first = get(0)?.get("value").and_then(line::first_chunk);
        let (len, mut block) = first.ok_or_else(|| damaged(rank))?;
        for part in 1..len.div_ceil(chunk) {
            block.extend(decode(&get(part)?, rank)?);
        }
        if block.len() == len { Ok(block) } else { Err(damaged(rank)) }
    }

    fn allgather(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        if self.gathers_at_once() {
            self.link.timeout = timeout;
            return self.gather_at_once(mine);
        }
        self.put(round, mine, timeout)?;
        session::get_all(self, round, mine, timeout)
    }

    fn sign_off(&mut self) {
        // An MPI that started after Photon signs off for both, and the link is then closed.
        if !mpi_is_running() {
            self.link.timeout = COURTESY;
            let _ = self.link.ask("cmd=finalize", "finalize_ack");
        }
    }
}
