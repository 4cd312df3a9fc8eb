//! RandomAccess: every rank updates random words of a table that is spread over a symmetric heap.
//!
//!     photon run -n 4 target/release/gups [WORDS_PER_RANK]

use std::time::Instant;

use photon::{
    AtomicOp, Config, Group, Notify, Photon, Region, RemoteAddress, RemoteRegion, Result,
};

/// Memory in which an object has the same offset on every rank.
struct Heap {
    own: Region,
    all: Vec<RemoteRegion>,
    used: usize,
}

impl Heap {
    fn new(photon: &Photon, words: usize) -> Result<Self> {
        let own = photon.alloc(8 * words)?;
        Ok(Self { all: photon.exchange(&own)?, own, used: 0 })
    }

    /// The offset of a new array. Every rank makes the same calls.
    fn array(&mut self, words: usize) -> usize {
        self.used += 8 * words;
        self.used - 8 * words
    }

    fn word(&self, rank: usize, array: usize, index: usize) -> RemoteAddress {
        self.all[rank].at(array + 8 * index)
    }
}

/// The benchmark's random numbers, from a linear-feedback shift register.
fn stream() -> impl Iterator<Item = u64> {
    let next = |&bits: &u64| Some((bits << 1) ^ ((bits >> 63) * 7));
    std::iter::successors(Some(0x9e37_79b9_7f4a_7c15), next)
}

fn main() -> Result<()> {
    let words = std::env::args().nth(1).map_or(Ok(1 << 18), |text| text.parse::<usize>());
    let words = words.ok().filter(|&words| words > 0).expect("usage: gups [WORDS_PER_RANK]");
    let photon = Photon::init(Config::from_env()?)?;
    let mut endpoint = photon.endpoint(0)?;
    let (rank, size, updates) = (photon.rank(), photon.size(), 4 * words);
    // The rank that owns the word which a random number picks, and the word's index there.
    let place = |random: u64| (random as usize / words % size, random as usize % words);

    let mut heap = Heap::new(&photon, words + size + 1)?;
    let (table, errors, reports) = (heap.array(words), heap.array(size), heap.array(1));
    let initial = Vec::from_iter((0..words).map(|index| (rank * words + index) as u64));
    heap.own.write(table, &initial)?;
    let mine = Vec::from_iter(stream().skip(rank * updates).take(updates));
    endpoint.barrier(&Group::ALL)?;

    let start = Instant::now();
    for random in mine {
        let (owner, index) = place(random);
        let (word, op) = (heap.word(owner, table, index), AtomicOp::Xor(random));
        while let Err(error) = endpoint.atomic_with_completion(owner, word, op, Notify::NONE) {
            if !error.is_busy() {
                return Err(error);
            }
            // This returns when there is room again. The only events here are failures.
            if let Some(event) = endpoint.wait(None)? {
                event.into_result()?;
            }
        }
    }
    endpoint.flush_all()?;
    endpoint.barrier(&Group::ALL)?;
    let seconds = start.elapsed().as_secs_f64();

    // Replaying every rank's updates on a copy of this part must undo them all.
    let mut part = vec![0u64; words];
    heap.own.read(table, &mut part)?;
    for random in stream().take(size * updates).filter(|&random| place(random).0 == rank) {
        part[place(random).1] ^= random;
    }
    let wrong = part.iter().zip(&initial).filter(|(word, initial)| word != initial).count();

    let (slot, signal) = (heap.word(0, errors, rank), heap.word(0, reports, 0));
    endpoint.put_with_signal(0, &[wrong as u64], slot, signal, AtomicOp::Add(1), Notify::NONE)?;
    if rank == 0 {
        endpoint.wait_until(&heap.own, reports, |count| count == size as u64, None)?;
        let mut counts = vec![0u64; size];
        heap.own.read(errors, &mut counts)?;
        let (total, wrong) = (size * updates, counts.iter().sum::<u64>());
        let (gups, backend) = (total as f64 / seconds / 1e9, photon.backend());
        println!("{total} updates, {wrong} errors, {gups:.5} GUPS, on {backend}");
        assert_eq!(wrong, 0);
    }
    photon.finalize()
}
