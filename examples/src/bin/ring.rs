//! Passes a token round all ranks, with put-with-completion.
//!
//!     photon run -n 8 target/release/ring

use photon::{Config, Event, Filter, Notify, Photon, Result};

const LAPS: u64 = 100;

fn main() -> Result<()> {
    let photon = Photon::init(Config::from_env()?)?;
    let mut endpoint = photon.endpoint(0)?;
    let (rank, size) = (photon.rank(), photon.size());
    let next = (rank + 1) % size;

    let inbox = photon.alloc(8)?;
    let inboxes = photon.exchange(&inbox)?;

    // The token counts its hops, and the remote id is the lap.
    let mut token = 0u64;
    for lap in 0..LAPS {
        let (to, notify) = (inboxes[next].at(0), Notify::remote(lap));
        if rank == 0 {
            endpoint.put_with_completion(next, &[token + 1], to, notify)?;
        }
        let event = endpoint.next_event(Filter::ANY)?.into_result()?;
        assert!(matches!(event, Event::Remote { id, .. } if id == lap), "{event:?}");
        token = inbox.load(0)?;
        if rank != 0 {
            endpoint.put_with_completion(next, &[token + 1], to, notify)?;
        }
    }

    if rank == 0 {
        assert_eq!(token, LAPS * size as u64);
        println!("the token made {token} hops round {size} ranks, on {}", photon.backend());
    }
    photon.finalize()
}
