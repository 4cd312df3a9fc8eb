//! Three ranks, of which the last is killed.

use std::collections::HashSet;
use std::io::Read;

use photon::{Endpoint, Region, RemoteRegion, Result};

use super::prelude::*;

const VICTIM: usize = 2;
const LEN: usize = 1 << 17;

/// A survivor's account of its dealings with the victim.
#[derive(Default)]
struct Account {
    open: HashSet<u64>,
    ids_received: u64,
    noticed: Option<Duration>,
}

impl Account {
    fn enter(&mut self, event: Event) {
        match event {
            Event::Device(_) => {}
            Event::Local { peer: VICTIM, id, .. } => assert!(self.open.remove(&id), "{id} again"),
            Event::Failed { peer: VICTIM, id: Some(id), error, .. } => {
                assert_names(&error, ErrorKind::PeerLost, VICTIM);
                assert!(self.open.remove(&id), "{id} ends again");
            }
            Event::Remote { peer: VICTIM, id, .. } if self.noticed.is_none() => {
                assert_eq!(id, self.ids_received);
                self.ids_received += 1;
            }
            Event::PeerLost { peer: VICTIM, error, .. } => {
                assert_names(&error, ErrorKind::PeerLost, VICTIM);
                assert_eq!(self.noticed.replace(process::now()), None, "it dies twice");
            }
            event => panic!("{event:?}"),
        }
    }

    /// Takes the remaining events, checks how long after the kill the news came, and has the
    /// survivors talk on and finalize. Only rank 0 knows when it `killed`.
    fn settle(mut self, launch: &Launch, r: &mut Rank, killed: Duration, all: &[RemoteRegion]) {
        while self.noticed.is_none() || !self.open.is_empty() {
            self.enter(r.event());
        }
        assert_eq!((r.arrived(), r.endpoint.outstanding(None)), (vec![], 0));
        let killed = Duration::from_nanos(r.gather(killed.as_nanos() as u64)[0]);
        let silence = if r.is_on_shared_memory() { Duration::ZERO } else { launch.short_timeout() };
        let delay = self.noticed.unwrap().checked_sub(killed).expect("it was lost while it lived");
        assert!(delay < silence + Duration::from_secs(2), "the news took {delay:?}");

        let refusal = r.endpoint.notify(VICTIM, Notify::remote(0)).unwrap_err();
        assert_names(&refusal, ErrorKind::PeerLost, VICTIM);
        let (other, mut sum) = (1 - r.me, [1]);
        r.post(|e| e.put_with_completion(other, "on", all[other].at(0), Notify::remote(8)));
        assert_eq!(r.remote().brief(), (other, 8, 2));
        r.endpoint.allreduce(&Group::new(0..2).unwrap(), &mut sum, Reduction::Sum).unwrap();
        assert_eq!(sum, [2]);
        r.photon.finalize().unwrap();
    }
}

fn meet(launch: &Launch) -> (Rank, Vec<RemoteRegion>, Process) {
    let mut r = launch.join_with_short_timeout();
    let ((_, all), victim) = (r.expose(LEN), launch.processes().remove(VICTIM));
    wire_up_all(&mut r);
    if r.me == VICTIM {
        launch.retire();
    } else {
        // It ends only once the victim has retired, which it cannot do when it is dead.
        r.barrier();
    }
    (r, all, victim)
}

/// Posts one of five kinds of operation, with `id` as its local id.
fn post_any(e: &mut Endpoint, local: &Region, to: (usize, RemoteRegion), id: u64) -> Result<()> {
    let (peer, place) = (to.0, to.1.at(0));
    match id % 5 {
        0 => e.put_with_completion(peer, &[id], place, Notify::both(id, id)),
        1 => e.put_with_completion(peer, local, place, Notify::both(id, id)),
        2 => e.get_with_completion(peer, local, place, Notify::local(id)),
        3 => e.atomic_with_completion(peer, place, AtomicOp::Add(1), Notify::local(id)),
        _ => e.send_with_completion(peer, local.source(0..5000)?, id, id),
    }
}

pub fn a_death_mid_stream_ends_each_operation_once(launch: &Launch) {
    let (mut r, all, victim) = meet(launch);
    if r.me == VICTIM {
        let mut sent = [0; 2];
        loop {
            for (peer, id) in sent.iter_mut().enumerate() {
                let (to, ids) = (all[peer].at(8), Notify::remote(*id));
                *id += u64::from(r.endpoint.put_with_completion(peer, "hi", to, ids).is_ok());
            }
            r.endpoint.wait(Duration::from_millis(1)).unwrap();
        }
    }
    let (local, mut account, mut killed) = (r.region(LEN), Account::default(), Duration::ZERO);
    for id in 0.. {
        if (r.me, id) == (0, r.count(2000) as u64) {
            killed = victim.kill();
        }
        let outcome = r.try_post(|e| post_any(e, &local, (VICTIM, all[VICTIM]), id));
        if let Err(error) = outcome {
            assert_names(&error, ErrorKind::PeerLost, VICTIM);
            break;
        }
        account.open.insert(id);
        if id % 64 == 0 {
            r.arrived().into_iter().for_each(|event| account.enter(event));
        }
    }
    account.settle(launch, &mut r, killed, &all);
}

pub fn a_death_mid_collective_fails_it_on_all_survivors(launch: &Launch) {
    let (mut r, all, victim) = meet(launch);
    let (len, mut victim, mut killer) = ([1, 50_000][launch.round], Some(victim), None);
    let error = loop {
        let mut sums = vec![1u64; len];
        match r.endpoint.allreduce(&Group::ALL, &mut sums, Reduction::Sum) {
            Ok(()) => assert!(sums.iter().all(|&sum| sum == 3)),
            Err(error) => break error,
        }
        if let (0, Some(victim)) = (r.me, victim.take()) {
            killer = Some(std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(10));
                victim.kill()
            }));
        }
    };
    assert_names(&error, ErrorKind::PeerLost, VICTIM);
    assert_names(&r.endpoint.barrier(&Group::ALL).unwrap_err(), ErrorKind::PeerLost, VICTIM);
    let killed = killer.map(|killer| killer.join().unwrap()).unwrap_or_default();
    Account::default().settle(launch, &mut r, killed, &all);
}

/// Rank 0 sleeps until it has room again, and rank 1 until its long message is taken.
pub fn a_death_behind_a_full_ledger_wakes_those_that_wait(launch: &Launch) {
    let (mut r, all, victim) = meet(launch);
    let mut account = Account::default();
    match r.me {
        0 => _ = super::pressure::fill_ledger(&mut r, VICTIM),
        1 => {
            r.post(|e| e.send_with_completion(VICTIM, &vec![1u8; 1 << 20], 0, 7));
            account.open.insert(7);
        }
        _ => return victim.await_end(),
    }
    r.barrier();
    let mut killed = Duration::ZERO;
    if r.me == 0 {
        let killer = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(100));
            victim.kill()
        });
        let error = r.try_post(|e| e.notify(VICTIM, Notify::remote(0))).unwrap_err();
        assert_names(&error, ErrorKind::PeerLost, VICTIM);
        killed = killer.join().unwrap();
    } else {
        let event = r.endpoint.wait_for(Filter::LOCAL, r.patience).unwrap().unwrap();
        assert!(matches!(event, Event::Failed { .. } | Event::PeerLost { .. }), "{event:?}");
        account.enter(event);
    }
    account.settle(launch, &mut r, killed, &all);
}

pub fn a_death_is_seen_though_a_forked_child_lives_on(launch: &Launch) {
    let (mut r, all, victim) = meet(launch);
    let mut account = Account::default();
    if r.me == VICTIM {
        // The input ends when the test does.
        process::fork(|| _ = std::io::stdin().read(&mut [0]));
        r.post(|e| e.notify(0, Notify::remote(0)));
        return victim.await_end();
    }
    let mut killed = Duration::ZERO;
    if r.me == 0 {
        account.enter(r.event());
        killed = victim.kill();
    }
    account.settle(launch, &mut r, killed, &all);
}

/// The moment is in init, in first contact, in traffic or in finalize, and the victim any rank.
pub fn a_death_at_any_moment_hangs_nobody(launch: &Launch) {
    let mut random = fastrand::Rng::with_seed(launch.round as u64);
    let (victim, in_init) = (launch.round % 3, random.u8(..4) == 0);
    let delay = Duration::from_micros(random.u64(..2 << random.clone().u32(6..13)));
    let process = launch.processes().remove(victim);
    std::thread::scope(|scope| {
        let light_fuse = || {
            if launch.me == victim {
                scope.spawn(|| {
                    std::thread::sleep(delay);
                    launch.retire();
                    process.kill();
                });
            }
        };
        in_init.then(light_fuse);
        let timeout = format!("{}ms", launch.short_timeout().as_millis());
        let joined = launch.try_join(&[("PHOTON_TIMEOUT", &timeout)]).and_then(|mut r| {
            let region = r.region(LEN);
            Ok((r.photon.exchange(&region)?, region, r))
        });
        match joined {
            Ok((all, region, mut r)) => {
                (!in_init).then(light_fuse);
                talk_to_all(&mut r, &region, &all, victim);
                launch.barrier();
                drop(region);
            }
            // A rank that has gone cannot be told from one that is elsewhere.
            Err(error) if error.kind() == ErrorKind::Unavailable => {}
            Err(error) => assert_says(&error, ErrorKind::Bootstrap, &format!("rank {victim}")),
        }
    });
}

fn talk_to_all(r: &mut Rank, region: &Region, all: &[RemoteRegion], victim: usize) {
    let (me, mut open) = (r.me, HashSet::new());
    for (id, peer) in (0..20).flat_map(|id| (0..3).map(move |peer| (id, peer))) {
        match r.try_post(|e| post_any(e, region, (peer, all[peer]), id)) {
            Ok(()) => assert!(open.insert((peer, id))),
            // The others may have finished before the signal reaches the victim.
            Err(error) => assert!(me == victim || error.peer() == Some(victim), "{error:?}"),
        }
    }
    if me == victim {
        let _ = r.photon.finalize();
        loop {
            std::thread::park();
        }
    }
    // Each survivor, itself included, gives each 12 remote ids and messages.
    let mut awaited = 24;
    while !open.is_empty() || awaited > 0 {
        match r.event() {
            Event::Local { peer, id, .. } => assert!(open.remove(&(peer, id))),
            Event::Failed { peer, id: Some(id), .. } if peer == victim => {
                assert!(open.remove(&(peer, id)));
            }
            Event::Remote { peer, .. } | Event::Message { peer, .. } => {
                awaited -= i32::from(peer != victim);
            }
            Event::PeerLost { peer, .. } if peer == victim => {}
            event => panic!("{event:?}"),
        }
    }
}
