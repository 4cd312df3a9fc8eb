//! A job of two ranks, as threads, through the public interface.

use std::sync::Barrier;
use std::sync::mpsc::channel;
use std::time::Duration;

use photon::{Bootstrap, Config, Endpoint, Event, Notify, Photon, Region, RemoteRegion};

pub const REGION: usize = 256 << 10;

pub struct Rank<'a> {
    pub photon: Photon,
    pub endpoint: Endpoint,
    pub region: Region,
    pub other: usize,
    pub theirs: RemoteRegion,
    pub barrier: &'a Barrier,
}

/// Runs `work` on both ranks, whose settings `configure` makes from the environment's.
pub fn pair(configure: impl Fn(Config, usize) -> Config + Sync, work: impl Fn(&mut Rank) + Sync) {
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
    pub fn next(&mut self) -> Event {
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
    pub fn put(&mut self, offset: usize, len: usize, id: u64) {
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
    pub fn stream(&mut self, count: u64, len: usize) {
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

    pub fn attribute(&self, name: &str) -> String {
        self.photon.attributes().into_iter().find(|found| found.name == name).expect(name).value
    }
}
