//! Requests and replies on tokio. Every rank serves a function, and its clients call every rank.
//!
//!     photon run -n 4 target/release/async-service

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use photon::{AsyncEndpoint, Config, Event, Filter, Group, Payload, Photon, Reduction, Result};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

const CLIENTS: usize = 16;
const CALLS: usize = 25;
/// A reply has its request's id, with this bit set.
const REPLY: u64 = 1 << 63;

#[derive(Clone)]
struct Service {
    endpoint: AsyncEndpoint,
    pending: Arc<Mutex<HashMap<u64, oneshot::Sender<Payload>>>>,
}

fn answer(rank: usize, request: &[u8]) -> Vec<u8> {
    [format!("rank {rank}: ").into_bytes(), request.to_ascii_uppercase()].concat()
}

impl Service {
    async fn call(&self, peer: usize, id: u64, request: &str) -> Result<Payload> {
        let (sender, reply) = oneshot::channel();
        self.pending.lock().unwrap().insert(id, sender);
        self.endpoint.send(peer, request, id).await?;
        Ok(reply.await.expect("the sender is kept until the reply comes"))
    }

    async fn handle(self, peer: usize, id: u64, request: Payload) -> Result<()> {
        // Work takes time, so replies overtake each other.
        tokio::time::sleep(Duration::from_millis(id % 3)).await;
        self.endpoint.send(peer, &answer(self.endpoint.rank(), &request), id | REPLY).await
    }

    /// Hands out requests and replies until something fails.
    async fn serve(&self) -> Result<usize> {
        let mut handlers = JoinSet::new();
        loop {
            // The future of the branch that loses is dropped, and no event with it.
            let event = tokio::select! {
                event = self.endpoint.next_event(Filter::ANY) => event?.into_result()?,
                Some(outcome) = handlers.join_next() => {
                    outcome.expect("no handler panics")?;
                    continue;
                }
            };
            let Event::Message { peer, id, data, .. } = event else { continue };
            if id & REPLY == 0 {
                handlers.spawn(self.clone().handle(peer, id, data));
            } else if let Some(caller) = self.pending.lock().unwrap().remove(&(id ^ REPLY)) {
                let _ = caller.send(data);
            }
        }
    }

    async fn client(self, client: usize) -> Result<usize> {
        let (rank, size) = (self.endpoint.rank(), self.endpoint.size());
        for id in client * CALLS..(client + 1) * CALLS {
            let (peer, request) = (id % size, format!("call {id} of rank {rank}. ").repeat(id));
            let reply = self.call(peer, id as u64, &request).await?;
            assert!(*reply == answer(peer, request.as_bytes()), "call {id} has a wrong reply");
        }
        Ok(CALLS)
    }

    /// Runs this rank's clients, and returns the replies that all ranks have checked.
    async fn run_clients(&self) -> Result<usize> {
        let clients = JoinSet::from_iter((0..CLIENTS).map(|client| self.clone().client(client)));
        let mut replies = [clients.join_all().await.into_iter().sum::<Result<usize>>()?];
        self.endpoint.allreduce(&Group::ALL, &mut replies, Reduction::Sum).await?;
        Ok(replies[0])
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let photon = Photon::init(Config::from_env()?)?;
    let service = Service { endpoint: photon.endpoint(0)?.into_async()?, pending: Arc::default() };
    // The allreduce ends only when every rank has its replies, so nobody stops serving too soon.
    let replies = tokio::select! {
        failure = service.serve() => failure?,
        replies = service.run_clients() => replies?,
    };
    if photon.rank() == 0 {
        println!("{replies} replies are right, on {}", photon.backend());
    }
    photon.finalize()
}
