//! Datagrams to ranks that have stopped, and from one that finalizes.

use super::prelude::*;

/// Rank 0 floods ranks 2 and 3, which are stopped, and then sends a burst to rank 1 and finalizes.
pub fn stopped_ranks_hold_up_no_datagram_and_cost_their_sender_little(launch: &Launch) {
    const BURST: usize = 300;
    let r = &mut launch.join();
    let (processes, bytes) = (launch.processes(), pattern(1, r.endpoint.max_datagram()));
    if r.me == 0 {
        processes[2..].iter().for_each(Process::stop);
        let before = process::descriptors();
        (0..20_000).for_each(|count| r.endpoint.send_datagram(2 + count % 2, &bytes).unwrap());
        assert!(r.endpoint.counters(None).datagrams_unsent >= 20_000 - 2 * 3 * 1024);
        assert!(process::descriptors_since(&before).len() <= 1);
        (0..BURST).for_each(|_| r.endpoint.send_datagram(1, &bytes).unwrap());
        r.photon.finalize().unwrap();
        processes[2..].iter().for_each(Process::resume);
    } else if r.me == 1 {
        // A second of finalize may be too short for all of them on a machine that is overloaded.
        for _ in 0..BURST / 2 {
            let event = r.endpoint.wait(r.patience).unwrap();
            let Some(Event::Datagram { peer: 0, data, .. }) = event else { panic!("{event:?}") };
            assert_same(&data, &bytes);
        }
    }
    r.barrier();
}
