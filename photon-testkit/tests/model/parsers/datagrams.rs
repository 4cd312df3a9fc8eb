//! What anybody on the network may send as a datagram.

use std::time::Duration;

use photon_core::engine::Limits;
use photon_core::regions::identity;
use photon_core::{Event, Filter, MulticastAddress};
use photon_testkit::sim::{CAPABLE, Datagrams};

use super::expand;
use crate::world::{Shape, World};

const JOINED: [u8; 16] = [1; 16];
const TO_GROUP: u64 = !0 << 32;

pub fn datagrams(input: &[u8]) -> bool {
    // The job's number is 7. The second word has the receiver, the endpoint and the length.
    let senders = [(7, 1), (7, 1), (7, 0), (7, 2), (8, 1)].map(|(job, rank)| identity(job, rank));
    let heads = senders.iter().flat_map(|&sender| {
        [0, 3, 1 << 16, 1 << 32, TO_GROUP | 2]
            .map(|word| [sender, word].map(u64::to_ne_bytes).concat())
    });
    let words: Vec<_> = heads.chain([JOINED.to_vec(), JOINED.to_vec(), vec![2; 16]]).collect();
    let bytes = expand(input, &Vec::from_iter(words.iter().map(Vec::as_slice)));

    let limits =
        Limits { queue_depth: 4, max_id: 8, max_message: 8, timeout: Duration::from_secs(1) };
    let shape = Shape {
        ranks: 2,
        per_host: 0,
        capabilities: CAPABLE,
        ledger_bytes: 8 << 10,
        ptrace: false,
        limits,
    };
    let (world, mut engines) = World::start_with(shape, 0, Datagrams::new(1024, false, 0));
    let joined = MulticastAddress::from_bytes(JOINED);
    assert_eq!(engines[0].join_multicast(joined, None), Ok(true));
    world.network.forge_datagram(0, &bytes);

    let events: Vec<_> = std::iter::from_fn(|| engines[0].probe(Filter::ANY).unwrap()).collect();
    for event in &events {
        let Event::Datagram { peer: 1, group, data, .. } = event else { panic!("{event:?}") };
        let to = if group.is_some() { TO_GROUP } else { 0 };
        let head = [identity(7, 1), to | data.len() as u64].map(u64::to_ne_bytes).concat();
        let packet = [&head[..], if group.is_some() { &JOINED } else { &[] }, data].concat();
        assert!(bytes.windows(packet.len()).any(|part| part == packet), "{event:?} was not sent");
    }
    assert!(events.len() <= limits.queue_depth && engines[0].contacted().is_empty());
    !events.is_empty()
}
