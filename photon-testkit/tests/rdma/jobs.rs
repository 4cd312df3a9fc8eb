//! Two ranks, as threads, through the public interface: what puts cost, and what faults do.

use std::process::Command;
use std::sync::Barrier;
use std::sync::mpsc::channel;
use std::time::Duration;

use photon::{
    AtomicOp, Bootstrap, Config, DeviceEventKind, Endpoint, ErrorKind, Event, Notify, Photon,
    Region, RemoteRegion,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const REGION: usize = 256 << 10;

struct Rank<'a> {
    photon: Photon,
    endpoint: Endpoint,
    region: Region,
    other: usize,
    theirs: RemoteRegion,
    barrier: &'a Barrier,
}

/// Runs `work` on both ranks, whose settings `configure` makes from the environment's.
fn pair(configure: impl Fn(Config, usize) -> Config + Sync, work: impl Fn(&mut Rank) + Sync) {
    let ((to_one, from_zero), (to_zero, from_one)) = (channel::<Vec<u8>>(), channel::<Vec<u8>>());
    let (barrier, configure, work) = (&Barrier::new(2), &configure, &work);
    std::thread::scope(|scope| {
        for (rank, outbox, inbox) in [(0, to_one, from_one), (1, to_zero, from_zero)] {
            let allgather = move |mine: &[u8], all: &mut [u8]| {
                outbox.send(mine.to_vec()).unwrap();
                let mut blocks = [mine.to_vec(), inbox.recv().unwrap()];
                blocks.rotate_left(rank);
                all.copy_from_slice(&blocks.concat());
                Ok(())
            };
            scope.spawn(move || {
                // The other rank would wait at the barrier for ever.
                let _fail_fast = ExitOnPanic;
                let config = configure(Config::from_env().unwrap(), rank);
                let photon =
                    Photon::init_with(config, Bootstrap::custom(rank, 2, allgather)).unwrap();
                let (endpoint, region) =
                    (photon.endpoint(0).unwrap(), photon.alloc(REGION).unwrap());
                let theirs = photon.exchange(&region).unwrap()[1 - rank];
                work(&mut Rank { photon, endpoint, region, other: 1 - rank, theirs, barrier });
            });
        }
    });
}

struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::exit(101);
        }
    }
}

impl Rank<'_> {
    fn next(&mut self) -> Event {
        let limit = std::time::Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(event) = self.endpoint.wait(Duration::from_secs(1)).unwrap() {
                return event;
            }
            assert!(
                std::time::Instant::now() < limit,
                "no event has come from rank {}",
                self.other
            );
        }
    }

    /// Puts `len` bytes from `offset` of this rank's region at the same offset of the other's.
    fn put(&mut self, offset: usize, len: usize, id: u64) {
        let (from, to) =
            (self.region.source(offset..offset + len).unwrap(), self.theirs.at(offset));
        while let Err(error) =
            self.endpoint.put_with_completion(self.other, from, to, Notify::remote(id))
        {
            assert!(error.is_busy(), "{error}");
            assert_eq!(self.endpoint.wait(Duration::from_secs(1)).unwrap(), None);
        }
    }

    /// Rank 0 makes `count` puts of `len` bytes, and rank 1 takes their ids.
    fn stream(&mut self, count: u64, len: usize) {
        for n in 0..count {
            if self.other == 1 {
                self.put(n as usize * len % REGION, len, n);
            } else {
                let event = self.next();
                assert!(
                    matches!(event, Event::Remote { id, .. } if id == n),
                    "{event:?} instead of {n}"
                );
            }
        }
        self.barrier.wait();
    }

    fn attribute(&self, name: &str) -> String {
        self.photon.attributes().into_iter().find(|found| found.name == name).expect(name).value
    }

    /// The work requests that a stream costs this rank: all, the inline, and the signalled.
    fn cost(&mut self, count: u64, len: usize) -> [u64; 3] {
        let counts = |rank: &Self| {
            ["work_requests", "inline_requests", "signalled_requests"]
                .map(|name| rank.attribute(name).parse::<u64>().unwrap())
        };
        let before = counts(self);
        self.barrier.wait();
        self.stream(count, len);
        let after = counts(self);
        self.barrier.wait();
        std::array::from_fn(|n| after[n] - before[n])
    }
}

/// No gathering, as on a card, and so long a timeout that no sign of life is counted.
fn as_on_a_card(config: Config, _: usize) -> Config {
    config.set("PHOTON_VERBS_GATHER", "no").timeout(Duration::from_secs(3600))
}

mod verbs {
    use super::*;

    #[test]
    fn a_small_put_is_one_work_request_and_a_large_one_two() {
        pair(as_on_a_card, |rank| {
            // These connect, and fetch the region's key.
            rank.stream(1, 64 << 10);
            rank.stream(1, 8);
            let costs = [8, 128, 1024, 64 << 10].map(|len| rank.cost(4, len));
            if rank.other == 1 {
                let requests = costs.map(|[all, inline, _]| (all, inline));
                assert_eq!(requests, [(4, 4), (4, 4), (4, 0), (8, 4)]);
            }
        });
    }

    #[test]
    fn in_a_stream_at_most_one_request_in_16_is_signalled_or_carries_only_credit() {
        const PUTS: u64 = 4000;
        pair(as_on_a_card, |rank| {
            rank.stream(1, 8);
            let [all, inline, signalled] = rank.cost(PUTS, 8);
            println!(
                "rank {}: {all} work requests, {inline} inline, {signalled} signalled",
                1 - rank.other
            );
            // All that the receiver posts is credit.
            let most = if rank.other == 1 { PUTS } else { PUTS / 16 };
            assert!((1..=most).contains(&all) && signalled <= PUTS / 16);
        });
    }

    #[test]
    fn a_tunable_attribute_takes_effect_and_a_fixed_one_is_refused() {
        pair(as_on_a_card, |rank| {
            rank.stream(1, 8);
            rank.photon.set_attribute("signal_interval", "1").unwrap();
            assert_eq!(rank.attribute("signal_interval"), "1");
            let [all, _, signalled] = rank.cost(10, 8);
            assert_eq!(all, signalled);
            let refusal =
                |name, value| rank.photon.set_attribute(name, value).unwrap_err().to_string();
            assert!(refusal("gid_index", "0").contains("gid_index is fixed"));
            assert!(refusal("retry_count", "8").contains("from 0 to 7"));
        });
    }
}

/// These need the two devices of `lossy-link.sh`.
mod link {
    use super::*;

    fn across(config: Config, rank: usize) -> Config {
        config.set("PHOTON_VERBS_DEVICE", format_args!("rxe{}", rank + 1))
    }

    fn run(command: &str) -> String {
        let output = Command::new("sh").args(["-c", command]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn five_percent_loss_only_slows_the_job() {
        run("for end in va vb; do tc qdisc add dev $end root netem loss 5%; done");
        let pattern: Vec<u32> =
            (0..REGION as u32 / 4).map(|n| n.wrapping_mul(0x9e37_79b9)).collect();
        pair(across, |rank| {
            for len in [1024, 32 << 10] {
                let (blank, mut found) = (vec![0; pattern.len()], vec![0u32; pattern.len()]);
                rank.region.write(0, if rank.other == 1 { &pattern } else { &blank }).unwrap();
                rank.barrier.wait();
                rank.stream((REGION / len) as u64, len);
                rank.endpoint.get(rank.other, &mut found, rank.theirs.at(0)).unwrap();
                assert!(found == pattern, "the bytes differ");
                rank.barrier.wait();
            }
            rank.region.store(0, 0u64).unwrap();
            rank.barrier.wait();
            for n in 0..40 {
                assert_eq!(
                    rank.endpoint.atomic(rank.other, rank.theirs.at(0), AtomicOp::Add(1)),
                    Ok(n)
                );
            }
            rank.barrier.wait();
        });
        let statistics =
            run("tc -s qdisc show dev va; tc qdisc del dev va root; tc qdisc del dev vb root");
        assert!(statistics.contains("netem") && !statistics.contains("dropped 0,"), "{statistics}");
    }

    #[test]
    fn a_downed_port_is_an_event_and_ends_what_is_open() {
        pair(
            |config, rank| across(config, rank).timeout(Duration::from_secs(4)),
            |rank| {
                rank.stream(1, 64 << 10);
                if rank.other == 1 {
                    run("ip link set va down");
                }
                rank.barrier.wait();
                // The post is refused if a sign of life has failed already.
                let posted = rank.endpoint.get_with_completion(
                    rank.other,
                    &rank.region,
                    rank.theirs.at(0),
                    Notify::local(5),
                );
                let (mut open, mut down, mut lost) = (posted.is_ok(), false, false);
                while open || !down || !lost {
                    match rank.next() {
                        Event::Device(news) => down |= news.kind == DeviceEventKind::PortDown,
                        Event::PeerLost { peer, .. } if peer == rank.other && !lost => lost = true,
                        Event::Failed { id: Some(5), error, .. }
                            if open && error.peer() == Some(rank.other) =>
                        {
                            open = false
                        }
                        other => panic!("{other:?}"),
                    }
                }
                rank.barrier.wait();
                if rank.other == 1 {
                    run("ip link set va up");
                }
                while !matches!(rank.next(), Event::Device(news) if news.kind == DeviceEventKind::PortUp)
                {
                }
            },
        );
    }
}

/// The error of `attempt`, made under `ulimit -l 64`.
fn under_a_lock_limit<T>(attempt: impl FnOnce() -> photon::Result<T>) -> String {
    let limit = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..limit }).unwrap();
    let outcome = attempt();
    setrlimit(Resource::Memlock, limit).unwrap();
    let error = outcome.err().expect("a process without CAP_IPC_LOCK meets the limit");
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    error.to_string()
}

#[test]
fn the_locked_memory_limit_is_named_with_the_bytes_wanted_and_the_remedy() {
    let start = || Photon::init(Config::from_env()?);
    let photon = start().unwrap();
    let of_alloc = under_a_lock_limit(|| photon.alloc(1 << 20));
    assert!(of_alloc.contains("cannot register 1 MiB on "), "{of_alloc}");
    assert!(photon.alloc(1 << 20).is_ok());
    // A card counts its queues against the limit, and Soft-RoCE only the first ledger.
    let of_job = under_a_lock_limit(|| start()?.endpoint(0)?.notify(0, Notify::remote(1)));
    for text in [of_alloc, of_job] {
        assert!(
            text.contains("locked-memory limit is 64 KiB. Raise it with `ulimit -l unlimited`"),
            "{text}"
        );
    }
}
