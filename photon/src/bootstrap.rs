//! Jobs that are not simply what the launcher started.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use photon_bootstrap::Bounds;
use photon_core::Result;

use crate::Config;

type Joined = Box<dyn photon_bootstrap::Bootstrap>;

/// How the ranks of a job find each other, for [`Photon::init_with`](crate::Photon::init_with).
pub struct Bootstrap<'a>(pub(crate) Box<dyn FnOnce(Duration) -> Result<Joined> + 'a>);

impl<'a> Bootstrap<'a> {
    /// Asks the launcher, through PMI or PMIx. Without one the job has a single rank.
    pub fn launcher() -> Self {
        Self(Box::new(photon_bootstrap::from_launcher))
    }

    /// Uses the caller's own exchange.
    ///
    /// `allgather(mine, all)` fills `all` with every rank's block, in rank order; the blocks of one
    /// call have the same length. It runs only on the thread that calls init or an exchange.
    ///
    /// ```
    /// use photon::{Bootstrap, Config, Photon};
    ///
    /// let alone = Bootstrap::custom(0, 1, |mine, all| Ok(all.copy_from_slice(mine)));
    /// assert_eq!(Photon::init_with(Config::new(), alone)?.size(), 1);
    /// # Ok::<(), photon::Error>(())
    /// ```
    pub fn custom(
        rank: usize,
        size: usize,
        allgather: impl FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static,
    ) -> Self {
        Self(Box::new(move |_| photon_bootstrap::from_functions(rank, size, allgather)))
    }

    /// Makes a job of a communicator's ranks. Photon works on a duplicate, so the program can go on
    /// using MPI.
    #[cfg(feature = "mpi")]
    pub fn mpi(communicator: &'a impl crate::mpi::traits::Communicator) -> Self {
        Self(Box::new(|timeout| photon_bootstrap::from_mpi(communicator, timeout)))
    }
}

/// Joins the job, and keeps the bootstrap to the interface and the ports that the settings allow.
pub fn join(bootstrap: Bootstrap<'_>, config: &Config, timeout: Duration) -> Result<Joined> {
    let mut joined = bootstrap.0(timeout)?;
    joined.confine(Bounds {
        address: photon_backend_fabric::named_address(&config.settings),
        // A wrong value allows none. It is reported when the ranks have met.
        ports: photon_backend_fabric::ports(&config.settings)
            .unwrap_or(Some(RangeInclusive::new(1, 0))),
    });
    Ok(joined)
}

impl fmt::Debug for Bootstrap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bootstrap").finish_non_exhaustive()
    }
}
