//! A bootstrap made from an allgather of equal blocks.

use photon_core::{Result, error};

use crate::Bootstrap;
use crate::{MAX_BLOCK, check_block, check_place};

/// A bootstrap from the caller's own `allgather(mine, all)`, which fills `all` with every rank's
/// `mine` in rank order. All ranks pass the same length, never 0. It runs only on the thread that
/// calls init or an exchange.
pub fn from_functions(
    rank: usize,
    size: usize,
    allgather: impl FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static,
) -> Result<Box<dyn Bootstrap>> {
    named("functions", rank, size, allgather)
}

pub(crate) fn named(
    name: &'static str,
    rank: usize,
    size: usize,
    gather: impl FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static,
) -> Result<Box<dyn Bootstrap>> {
    check_place(rank, size)?;
    Ok(Box::new(Functions { name, rank, size, gather }))
}

struct Functions<F> {
    name: &'static str,
    rank: usize,
    size: usize,
    gather: F,
}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<()>> Functions<F> {
    fn gather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        let len = mine.len().saturating_mul(self.size);
        all.try_reserve_exact(len)
            .map_err(|_| error!(Exhausted, "no memory for an allgather of {len} bytes"))?;
        all.resize(len, 0);
        (self.gather)(mine, &mut all)?;
        Ok(all)
    }

    /// Every rank's length. Each comes with its rank and size, to catch a faulty function.
    fn lengths(&mut self, mine: usize) -> Result<Vec<usize>> {
        let size = self.size;
        let header = [self.rank, size, mine].map(|word| (word as u32).to_le_bytes());
        let headers = self.gather(header.as_flattened())?;
        let words = headers.as_chunks::<4>().0.as_chunks::<3>().0;
        let check = |(place, header): (usize, &[[u8; 4]; 3])| match header
            .map(|word| u32::from_le_bytes(word) as usize)
        {
            [rank, of, len] if (rank, of) == (place, size) && len <= MAX_BLOCK => Ok(len),
            [rank, of, _] => Err(error!(
                Bootstrap,
                "the allgather function returned a block from \"rank {rank} of {of}\" where \
                     that of rank {place} of {size} belongs. It must gather in rank order, and \
                     every rank must be given its own rank and the same size"
            )),
        };
        words.iter().enumerate().map(check).collect()
    }
}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<()> + Send> Bootstrap for Functions<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        check_block(mine)?;
        let lengths = self.lengths(mine.len())?;
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if longest == 0 {
            return Ok(vec![Vec::new(); self.size]);
        }
        let mut padded = mine.to_vec();
        padded.resize(longest, 0);
        let all = self.gather(&padded)?;
        Ok(all.chunks(longest).zip(lengths).map(|(block, len)| block[..len].to_vec()).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier, Mutex};

    use photon_core::ErrorKind;

    use super::*;

    #[test]
    fn blocks_of_different_lengths_reach_every_rank() {
        let shared = Arc::new((Barrier::new(3), Mutex::new(vec![Vec::new(); 3])));
        let ranks = [0, 1, 2].map(|rank| {
            let shared = shared.clone();
            let gather = move |mine: &[u8], all: &mut [u8]| {
                shared.1.lock().unwrap()[rank] = mine.to_vec();
                shared.0.wait();
                all.copy_from_slice(&shared.1.lock().unwrap().concat());
                shared.0.wait();
                Ok(())
            };
            let mut job = from_functions(rank, 3, gather).unwrap();
            std::thread::spawn(move || (job.allgather(&vec![7; rank * 2]), job.allgather(&[])))
        });
        for rank in ranks {
            let (uneven, empty) = rank.join().unwrap();
            assert_eq!(uneven.unwrap(), [vec![], vec![7; 2], vec![7; 4]]);
            assert_eq!(empty.unwrap(), vec![Vec::<u8>::new(); 3]);
        }
    }

    #[test]
    fn a_function_that_gathers_nothing_is_caught() {
        let error = from_functions(0, 2, |_, _| Ok(())).unwrap().allgather(b"x").unwrap_err();
        assert!(error.to_string().contains("rank order"), "{error}");
    }

    #[test]
    fn an_absurd_rank_or_size_is_refused() {
        for (rank, size) in [(0, 0), (2, 2), (usize::MAX, 2), (0, 1_000_000)] {
            let error = from_functions(rank, size, |_, _| Ok(())).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        }
    }
}
