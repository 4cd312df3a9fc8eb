//! PMIx, which Open MPI's `mpirun`, `srun --mpi=pmix` and PALS serve.

mod sys;

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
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

/// The same for a get.
struct Get {
    owner: Proc,
    key: CString,
    done: SyncSender<(c_int, Option<Vec<u8>>)>,
}

/// Passes on the bytes of a number or a byte object.
unsafe extern "C" fn get_ended(status: c_int, value: *mut Value, get: *mut c_void) {
    // SAFETY: `get` is the box that `Client::read` leaked, and this is called once for it. On success
    // the value is lent for the call, and `kind` says which member of its union is set.
    let (get, bytes) = unsafe {
        let value = if status == sys::SUCCESS { value.as_ref() } else { None };
        let bytes = match value {
            Some(Value { kind: sys::UINT32, data }) => Some(data.uint32.to_ne_bytes().to_vec()),
            Some(Value { kind: sys::BYTE_OBJECT, data }) if !data.bo.bytes.is_null() => {
                Some(std::slice::from_raw_parts(data.bo.bytes, data.bo.size).to_vec())
            }
            _ => None,
        };
        (Box::from_raw(get.cast::<Get>()), bytes)
    };
    let _ = get.done.send((status, bytes));
}

/// Servers differ in whether they honour `PMIX_TIMEOUT`, so the time is kept here.
fn within<T>(timeout: Duration, outcome: &Receiver<T>) -> Option<T> {
    let deadline = Deadline::after(timeout);
    std::iter::from_fn(|| deadline.next_sleep()).find_map(|sleep| outcome.recv_timeout(sleep).ok())
}

fn key(round: u64) -> CString {
    CString::new(format!("photon.{round}")).unwrap_or_default()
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
    fn read(&self, rank: u32, key: &CStr, timeout: Duration) -> Result<Vec<u8>> {
        let (owner, (done, outcome)) = (Proc { rank, ..self.me }, sync_channel(1));
        let get = Box::into_raw(Box::new(Get { owner, key: key.into(), done }));
        // SAFETY: `get` lives until the callback, which PMIx makes only if it returns success.
        unsafe {
            let (owner, key) = (&raw const (*get).owner, (*get).key.as_ptr());
            let status = (self.api.get_nb)(owner, key, null(), 0, get_ended, get.cast());
            if status != sys::SUCCESS {
                get_ended(status, null_mut(), get.cast());
            }
        }
        let (status, bytes) = within(timeout, &outcome).ok_or_else(|| {
            error!(Timeout, "timed out after {timeout:?} waiting for the launcher in PMIx_Get")
        })?;
        self.check("PMIx_Get", status)?;
        bytes.ok_or_else(|| error!(Bootstrap, "PMIx holds a value of the wrong type for {key:?}"))
    }

    /// It collects the data, so that a get needs neither its rank nor that rank's host to be alive.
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
        let status = within(timeout, &outcome);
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

    fn connect(timeout: Duration) -> Result<Self> {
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
        let size = client.read(sys::RANK_WILDCARD, sys::JOB_SIZE, timeout)?;
        client.size = size.try_into().map_or(0, u32::from_ne_bytes) as usize;
        check_place(client.me.rank as usize, client.size)?;
        Ok(client)
    }

    fn place(&self) -> (usize, usize) {
        (self.me.rank as usize, self.size)
    }

    fn put(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<()> {
        let key = key(round);
        // One byte more, since some versions drop an empty object.
        let block = [mine, &[0]].concat();
        let bo = ByteObject { bytes: block.as_ptr(), size: block.len() };
        let mut value = Value { kind: sys::BYTE_OBJECT, data: Data { bo } };
        // SAFETY: PMIx is initialised, and copies the key and the value before it returns.
        unsafe {
            self.check("PMIx_Put", (self.api.put)(sys::GLOBAL, key.as_ptr(), &mut value))?;
            self.check("PMIx_Commit", (self.api.commit)())?;
        }
        self.fence(timeout)
    }

    fn get(&mut self, round: u64, rank: usize, timeout: Duration) -> Result<Vec<u8>> {
        let mut block = self.read(rank as u32, &key(round), timeout)?;
        block.pop();
        Ok(block)
    }

    fn sign_off(&mut self) {
        // SAFETY: this balances the one `PMIx_Init`. Without arguments it waits for no other rank.
        unsafe { (self.api.finalize)(null(), 0) };
    }
}
