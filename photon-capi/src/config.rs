//! From `struct photon_config_t` to settings and a bootstrap.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use api::internal::c::{self, MAX_ID, Settings, error};
use api::{Bootstrap, Config, Photon, Result};

use crate::abi::{Text, rank, required};
use crate::origin::Origin;

const EXCH_MPI: c_int = 1;
const EXCH_PMI: c_int = 2;
const EXCH_EXTERNAL: c_int = 8;

/// Room for the longest note of the rendezvous calls.
const LEAST_ID: usize = 64;
const DEFAULT_BACKLOG: usize = 1 << 20;
const DEFAULT_ENTRIES: usize = 64;
const LARGEST_LEDGER: usize = 16 << 20;
/// A ledger is this many times the room that it keeps for ids. The rest is for payloads.
const LEDGER_PER_ID_ROOM: usize = 4;

/// The original's provider and devices, which old programs pass whether or not their user has chosen them. They
/// are the weakest of hints, and are taken only where the ranking puts them first by itself.
const OLD_DEFAULTS: [&str; 2] = ["sockets", "qib0+mlx4_0"];

/// A member that is not read, and that callers may leave uninitialised.
type Unread<T> = MaybeUninit<T>;

#[repr(C)]
pub struct CConfig {
    address: c_int,
    nproc: c_int,
    ibv: Ibv,
    ugni: Ugni,
    fi: Fi,
    forwarder: Forwarder,
    cap: Cap,
    comp_order: c_int,
    barrier: Option<extern "C" fn(*mut c_void) -> c_int>,
    allgather: Option<extern "C" fn(*mut c_void, *mut u8, *mut u8, c_int) -> c_int>,
    comm: *const c_void,
    meta_exch: c_int,
    backend: c_int,
    coll: Unread<c_int>,
}

#[repr(C)]
struct Ibv {
    eth_dev: Unread<Text>,
    ib_dev: Text,
    switches: Unread<[c_int; 3]>,
    ud_gid_prefix: Unread<Text>,
}

#[repr(C)]
struct Ugni {
    eth_dev: Unread<Text>,
    bte_thresh: c_int,
}

#[repr(C)]
struct Fi {
    eth_dev: Text,
    names: Unread<[Text; 3]>,
    provider: Text,
}

#[repr(C)]
struct Forwarder {
    use_forwarder: c_int,
    eids: Unread<*const Text>,
}

#[repr(C)]
struct Cap {
    max_cid_size: c_int,
    eager_sizes: Unread<[c_int; 4]>,
    ledger_entries: c_int,
    max_rd: c_int,
    queues: Unread<[c_int; 3]>,
}

fn given(settings: &Settings, name: &str) -> Option<String> {
    settings.given().find(|&(other, _)| other == name).map(|(_, value)| value.to_owned())
}

/// The environment has the last word.
fn set_if_unset(settings: &mut Settings, name: &str, value: impl ToString) {
    if given(settings, name).is_none() {
        settings.set(name, &value.to_string());
    }
}

/// A setting's number, or its default.
fn number(settings: &Settings, name: &str) -> Option<usize> {
    let setting = c::all_settings().find(|setting| setting.name == name)?;
    Some(settings.number(setting).ok()?? as usize)
}

impl CConfig {
    /// The settings, and the longest id that the caller may post.
    pub fn settings(&self) -> Result<(Config, usize)> {
        if !(0..=2).contains(&self.comp_order) {
            return Err(error!(Setting, "comp_order is {}, not a PHOTON_ORDER_", self.comp_order));
        }
        // A wrong variable is left for init, which tells every rank of it.
        let mut config = c::config_from_env();
        let settings = c::settings(&mut config);
        self.choose_backend(settings)?;
        if self.forwarder.use_forwarder != 0 {
            set_if_unset(settings, "PHOTON_PROXY", "yes");
        }
        let Some(default) = number(settings, "PHOTON_MAX_ID") else { return Ok((config, 0)) };
        let longest = match usize::try_from(self.cap.max_cid_size) {
            Ok(bytes) if bytes > MAX_ID => {
                return Err(error!(Setting, "max_cid_size is {bytes}, but is at most {MAX_ID}"));
            }
            Ok(0) if given(settings, "PHOTON_MAX_ID").is_some() => default,
            Ok(bytes) => bytes.max(8),
            Err(_) => default,
        };
        let bytes = (self.room_for_ids(longest) * LEDGER_PER_ID_ROOM).next_power_of_two();
        let least = number(settings, "PHOTON_LEDGER_SIZE").unwrap_or(0);
        set_if_unset(settings, "PHOTON_LEDGER_SIZE", bytes.min(LARGEST_LEDGER).max(least));
        Ok((config.max_id(longest.max(LEAST_ID)), longest))
    }

    /// The ledger bytes that `ledger_entries` ids of the longest kind take.
    pub fn room_for_ids(&self, longest: usize) -> usize {
        let entries = usize::try_from(self.cap.ledger_entries).ok().filter(|&entries| entries > 0);
        entries.unwrap_or(DEFAULT_ENTRIES) * c::room_for_id(1 + longest)
    }

    /// Tells the caller its rank and the job's size, unless they came from the caller.
    pub fn write_back(&mut self, photon: &Photon) {
        if matches!(self.meta_exch, EXCH_PMI | EXCH_MPI) {
            (self.address, self.nproc) = (photon.rank() as c_int, photon.size() as c_int);
        }
    }

    pub fn origin(&self) -> Origin {
        match self.meta_exch {
            EXCH_EXTERNAL => Origin::Callers([self.address, self.nproc].map(rank)),
            EXCH_PMI => Origin::World,
            EXCH_MPI => Origin::of_communicator(self.comm),
            _ => Origin::Unstated,
        }
    }

    fn choose_backend(&self, settings: &mut Settings) -> Result<()> {
        let chosen = ["auto", "verbs", "ugni", "fabric"].get(self.backend as usize);
        let chosen = *chosen.ok_or_else(|| {
            error!(Setting, "backend is {}, which is not a PHOTON_BACKEND_", self.backend)
        })?;
        let named = given(settings, "PHOTON_BACKEND").map(|name| name.to_ascii_lowercase());
        let named = named.filter(|name| name != "auto");
        let backend = named.as_deref().unwrap_or(chosen);
        settings.set("PHOTON_BACKEND", backend);

        let names = [
            ("verbs", "PHOTON_VERBS_DEVICE", self.ibv.ib_dev),
            ("fabric", "PHOTON_FABRIC_PROVIDER", self.fi.provider),
            ("fabric", "PHOTON_FABRIC_INTERFACE", self.fi.eth_dev),
        ];
        for (owner, name, text) in names {
            // The members of another backend may never have been set.
            let text = [owner, "auto"].contains(&backend).then(|| text.get()).flatten();
            match text {
                Some(text) if OLD_DEFAULTS.contains(&&*text) => {}
                Some(text) if owner == chosen && named.is_none() => {
                    set_if_unset(settings, name, text);
                }
                Some(text) => settings.set_hint(name, &text),
                None => {}
            }
        }
        if chosen == "ugni" && self.ugni.bte_thresh >= 0 {
            // 0 means never, and that is as near as the setting comes.
            let most = 64 << 10;
            let bytes =
                if self.ugni.bte_thresh == 0 { most } else { self.ugni.bte_thresh.min(most) };
            set_if_unset(settings, "PHOTON_UGNI_BTE_THRESHOLD", bytes);
        }
        Ok(())
    }

    /// How many posts to one peer may wait.
    pub fn backlog(&self) -> usize {
        match self.cap.max_rd {
            0 => usize::MAX,
            posts => usize::try_from(posts).unwrap_or(DEFAULT_BACKLOG),
        }
    }

    pub fn bootstrap(&self) -> Result<Bootstrap<'static>> {
        match self.meta_exch {
            EXCH_EXTERNAL => self.callers_own(),
            EXCH_PMI => Ok(Bootstrap::launcher()),
            EXCH_MPI => from_mpi(self.comm),
            other => Err(error!(
                Bootstrap,
                "meta_exch is {other}, but must be PHOTON_EXCH_PMI, PHOTON_EXCH_MPI or \
                 PHOTON_EXCH_EXTERNAL"
            )),
        }
    }

    fn callers_own(&self) -> Result<Bootstrap<'static>> {
        required(self.barrier, "exch.barrier")?;
        let allgather = required(self.allgather, "exch.allgather")?;
        let (Ok(rank), Ok(size)) = (self.address.try_into(), self.nproc.try_into()) else {
            let (rank, size) = (self.address, self.nproc);
            return Err(error!(
                InvalidArgument,
                "there is no rank {rank} in a job of {size} ranks"
            ));
        };
        Ok(Bootstrap::custom(rank, size, move |mine, all| {
            // The prototype lets the function write what it sends.
            let mut mine = mine.to_vec();
            let len = mine.len() as c_int;
            check("allgather", allgather(null_mut(), mine.as_mut_ptr(), all.as_mut_ptr(), len))
        }))
    }

    /// Runs the caller's barrier, if the bootstrap is the caller's.
    pub fn meet(&self) -> Result<()> {
        let barrier = self.barrier.filter(|_| self.meta_exch == EXCH_EXTERNAL);
        barrier.map_or(Ok(()), |barrier| check("barrier", barrier(null_mut())))
    }
}

fn check(function: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error!(Bootstrap, "exch.{function} returned {code}")) }
}

#[cfg(feature = "mpi")]
fn from_mpi(comm: *const c_void) -> Result<Bootstrap<'static>> {
    // SAFETY: the header asks for null, or a pointer to a communicator.
    let join = move |timeout| unsafe { photon_bootstrap::from_mpi_raw(comm, timeout) };
    Ok(c::bootstrap_from(join))
}

#[cfg(not(feature = "mpi"))]
fn from_mpi(_: *const c_void) -> Result<Bootstrap<'static>> {
    Err(error!(
        Unavailable,
        "PHOTON_EXCH_MPI needs a libphoton that was built with the feature `mpi` (scripts/install \
         --features mpi). For all ranks of MPI_COMM_WORLD, PHOTON_EXCH_PMI works without it"
    ))
}

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, c_char};

    use super::*;

    #[test]
    fn the_originals_default_names_bind_nothing_and_others_do() {
        let chosen = |backend, provider: &CStr, device: &CStr| {
            // SAFETY: all members take zeros, and a `Text` is a pointer to a C string.
            let config = unsafe {
                let text = |text: &CStr| std::mem::transmute::<*const c_char, Text>(text.as_ptr());
                let mut config = CConfig { backend, ..std::mem::zeroed() };
                (config.fi.provider, config.ibv.ib_dev) = (text(provider), text(device));
                config
            };
            let mut settings = Settings::default();
            config.choose_backend(&mut settings).unwrap();
            let said = c::all_settings().filter(|setting| setting.name != "PHOTON_BACKEND");
            let said = said.flat_map(|it| {
                [given(&settings, it.name), settings.hint(it).map(|it| format!("{it}?"))]
            });
            said.flatten().collect::<Vec<_>>().join(" ")
        };
        assert_eq!([0, 1, 3].map(|backend| chosen(backend, c"sockets", c"qib0+mlx4_0")), [""; 3]);
        let named = [0, 1, 3].map(|backend| chosen(backend, c"cxi", c"mlx4_0"));
        assert_eq!(named, ["mlx4_0? cxi?", "mlx4_0", "cxi"]);
    }

    #[cfg(not(feature = "mpi"))]
    #[test]
    fn mpi_without_its_feature_is_an_error_that_names_it() {
        let error = super::from_mpi(std::ptr::null()).err().unwrap();
        assert!(error.to_string().contains("feature `mpi`"));
    }
}
