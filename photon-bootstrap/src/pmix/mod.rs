//! PMIx, which Open MPI's `mpirun`, `srun --mpi=pmix` and PALS serve.

mod sys;

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use photon_core::{Result, error};
use photon_sys::clock::Deadline;

use crate::{check_place, never_arrived, session};
use sys::{Api, ByteObject, Data, Info, Proc, Value};

pub(crate) struct Client {
    api: Api,
    me: Proc,
    size: usize,
}

/// What a fence in flight refers to. Its callback frees it, which may be after a timeout.
struct Fence {
    collect: Info,
    done: SyncSender<c_int>,
}

unsafe extern "C" fn fence_ended(status: c_int, fence: *mut c_void) {
    // SAFETY: `fence` is the box that `Client::fence` leaked, and this is called once for it.
    let fence = unsafe { Box::from_raw(fence.cast::<Fence>()) };
    let _ = fence.done.send(status);
}

impl Client {
    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if matches!(status, sys::SUCCESS | sys::OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: it returns a static string for every code.
        let cause = unsafe { CStr::from_ptr((self.api.error_string)(status)) }.to_string_lossy();
        Err(error!(
            Bootstrap,
            "{call} failed with {cause}: a rank or the launcher has ended, or libpmix.so.2 is not \
             the one that the launcher uses (LD_LIBRARY_PATH chooses it)"
        ))
    }

    /// The bytes of the number or byte object that `rank` has under `key`.
    fn get(&self, rank: u32, key: &CStr) -> Result<Vec<u8>> {
        let (owner, mut value) = (Proc { rank, ..self.me }, null_mut());
        // SAFETY: the arguments outlive the call. On success `value` and a byte object's bytes
        // are ours and come from malloc, and `kind` says which member of the union is set.
        let bytes = unsafe {
            self.check("PMIx_Get", (self.api.get)(&owner, key.as_ptr(), null(), 0, &mut value))?;
            let bytes = match value.as_ref() {
                Some(Value { kind: sys::UINT32, data }) => Some(data.uint32.to_ne_bytes().to_vec()),
                Some(Value { kind: sys::BYTE_OBJECT, data }) if !data.bo.bytes.is_null() => {
                    let bytes = std::slice::from_raw_parts(data.bo.bytes, data.bo.size).to_vec();
                    libc::free(data.bo.bytes.cast_mut().cast());
                    Some(bytes)
                }
                _ => None,
            };
            libc::free(value.cast());
            bytes
        };
        bytes.ok_or_else(|| error!(Bootstrap, "PMIx holds a value of the wrong type for {key:?}"))
    }

    /// Servers differ in whether they honour `PMIX_TIMEOUT`, so the time is kept here.
    fn fence(&self, timeout: Duration) -> Result<()> {
        let value = Value { kind: sys::BOOL, data: Data { whole: [0; 3] } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        collect.value.data.flag = true;
        let key = sys::COLLECT_DATA.to_bytes();
        collect.key[..key.len()].copy_from_slice(key);
        let (done, outcome) = sync_channel(1);
        let fence = Box::into_raw(Box::new(Fence { collect, done }));
        // SAFETY: `fence` lives until the callback, which PMIx makes only if it returns success.
        unsafe {
            let collect = &raw const (*fence).collect;
            let status = (self.api.fence_nb)(null(), 0, collect, 1, fence_ended, fence.cast());
            if status != sys::SUCCESS {
                fence_ended(status, fence.cast());
            }
        }
        let deadline = Deadline::after(timeout);
        let mut sleeps = std::iter::from_fn(|| deadline.next_sleep());
        let status = sleeps.find_map(|sleep| outcome.recv_timeout(sleep).ok());
        let late = || never_arrived(self.me.rank as usize, self.size, "another rank", timeout);
        self.check("PMIx_Fence", status.ok_or_else(late)?)
    }
}

impl session::Client for Client {
    const NAME: &str = "pmix";

    fn session() -> &'static session::Slot<Self> {
        static SESSION: session::Slot<Client> = session::Slot::new(None);
        &SESSION
    }

    fn connect(_: Duration) -> Result<Self> {
        let api = Api::load().map_err(|cause| {
            error!(
                Unavailable,
                "the launcher speaks PMIx, but its library does not load: {cause}. Install it \
                 (libpmix2 on Debian), or add the launcher's own to LD_LIBRARY_PATH"
            )
        })?;
        let mut client = Self { api, me: Proc { nspace: [0; 256], rank: 0 }, size: 0 };
        // SAFETY: `me` is writable. PMIx counts its users, so an MPI may initialise it as well.
        let status = unsafe { (client.api.init)(&mut client.me, null_mut(), 0) };
        client.check("PMIx_Init", status)?;
        let size = client.get(sys::RANK_WILDCARD, sys::JOB_SIZE)?;
        client.size = size.try_into().map_or(0, u32::from_ne_bytes) as usize;
        check_place(client.me.rank as usize, client.size)?;
        Ok(client)
    }

    fn place(&self) -> (usize, usize) {
        (self.me.rank as usize, self.size)
    }

    fn allgather(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let key = format!("photon.{round}\0");
        let key = CStr::from_bytes_until_nul(key.as_bytes()).unwrap_or_default();
        // One byte more, since some versions drop an empty object.
        let block = [mine, &[0]].concat();
        let bo = ByteObject { bytes: block.as_ptr(), size: block.len() };
        let mut value = Value { kind: sys::BYTE_OBJECT, data: Data { bo } };
        // SAFETY: PMIx is initialised, and copies the key and the value before it returns.
        unsafe {
            self.check("PMIx_Put", (self.api.put)(sys::GLOBAL, key.as_ptr(), &mut value))?;
            self.check("PMIx_Commit", (self.api.commit)())?;
        }
        self.fence(timeout)?;
        let fetch = |rank| {
            let mut block = self.get(rank, key)?;
            block.pop();
            Ok(block)
        };
        (0..self.size as u32).map(fetch).collect()
    }

    fn sign_off(&mut self) {
        // SAFETY: this balances the one `PMIx_Init`. Without arguments it waits for no other rank.
        unsafe { (self.api.finalize)(null(), 0) };
    }
}
