//! libfabric's objects, owned. Each keeps what it depends on open.

use std::ffi::c_int;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use photon_core::Result;
use photon_sys::ForkGuard;

use crate::ffi::*;
use crate::library::{Info, Library};

/// Calls an entry of an object's table, as libfabric's inline functions do.
macro_rules! call {
    ($object:expr, $table:ident.$entry:ident($($argument:expr),*)) => {{
        let object = $object.raw();
        ((*(*object).$table).$entry)(object.cast() $(, $argument)*)
    }};
}
pub(crate) use call;

/// An open object. `T` starts with a `fid`.
pub struct Object<T>(NonNull<T>, ForkGuard);

// SAFETY: libfabric's objects belong to no thread, and the domain's lock serializes their use.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes the object that `open` stores, or returns its error number.
    ///
    /// # Safety
    /// If `open` returns 0, it has stored an open object that nobody else will close.
    pub unsafe fn open(open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, c_int> {
        let mut raw = null_mut();
        status(open(&mut raw))?;
        NonNull::new(raw).map(|raw| Self(raw, ForkGuard::this_process())).ok_or(libc::EINVAL)
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> *mut fid {
        self.raw().cast()
    }

    /// Whether this process is a forked child of the one that opened it.
    pub fn is_inherited(&self) -> bool {
        self.1.is_inherited()
    }

    /// Binds `other`, which the caller keeps open for as long as `self`.
    pub fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<(), c_int> {
        // SAFETY: both are open.
        status(unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) })
    }

    pub fn enable(&self) -> Result<(), c_int> {
        // SAFETY: the object is open, and this command has no argument.
        status(unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, null_mut()) })
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let mut fd: RawFd = -1;
        // SAFETY: for such a queue the command stores an `int`, which stays open with the queue.
        unsafe {
            let code = ((*(*self.fid()).ops).control)(self.fid(), FI_GETWAIT, (&raw mut fd).cast());
            (code == 0 && fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }

    /// The address of an endpoint.
    ///
    /// # Safety
    /// `T` is `fid_ep` or `fid_pep`, which both start as the latter.
    unsafe fn endpoint_name(&self) -> Result<Vec<u8>, c_int> {
        let mut name = vec![0; 256];
        let mut len = name.len();
        let table = self.raw().cast::<fid_pep>();
        // SAFETY: the endpoint is open, and `len` is the size of `name`.
        status(unsafe { ((*(*table).cm).getname)(self.fid(), name.as_mut_ptr(), &mut len) })?;
        name.truncate(len);
        Ok(name)
    }
}

impl Object<fid_ep> {
    pub fn name(&self) -> Result<Vec<u8>, c_int> {
        // SAFETY: it is an endpoint.
        unsafe { self.endpoint_name() }
    }
}

impl Object<fid_pep> {
    pub fn name(&self) -> Result<Vec<u8>, c_int> {
        // SAFETY: it is a passive endpoint.
        unsafe { self.endpoint_name() }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // A child shares its parent's sockets and queues, which closing would shut down.
        if self.is_inherited() {
            return;
        }
        // SAFETY: the object is open, and is not used again.
        let code = unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        if code != 0 {
            tracing::debug!(code, "libfabric did not close a {}", std::any::type_name::<T>());
        }
    }
}

/// Turns libfabric's zero or negative result into nothing or a positive error number.
pub fn status(code: c_int) -> Result<(), c_int> {
    if code == 0 { Ok(()) } else { Err(code.abs()) }
}

/// A device, opened for one port alone so that ports share no lock.
pub struct Domain {
    pub domain: Object<fid_domain>,
    pub fabric: Object<fid_fabric>,
    pub library: &'static Library,
}

impl Domain {
    pub fn open(library: &'static Library, info: &Info) -> Result<Self, c_int> {
        let attributes = info.top().fabric_attr;
        // SAFETY: `info` came from `library`, and both calls store a new object.
        unsafe {
            let fabric = Object::open(|out| (library.exports.fabric)(attributes, out, null_mut()))?;
            let open = |out| call!(fabric, ops.domain(info.raw(), out, null_mut()));
            let domain = info.opening(|| Object::open(open))?;
            Ok(Self { domain, fabric, library })
        }
    }

    /// Has the endpoints that cxi opens from now on use the descriptors that they are given.
    pub fn use_descriptors(&self) -> Result<(), c_int> {
        let (domain, name, mut table) = (self.domain.fid(), c"dom_ops_v3".as_ptr(), null_mut());
        // SAFETY: a domain that knows the name stores a table of that form.
        unsafe {
            status(((*(*domain).ops).ops_open)(domain, name, 0, &mut table, null_mut()))?;
            status(((*table.cast::<fi_cxi_dom_ops>()).enable_hybrid_mr_desc)(domain, true))
        }
    }

    /// An endpoint that reports to `queue`, not yet enabled.
    pub fn endpoint(&self, info: &Info, queue: &Queue) -> Result<Object<fid_ep>, c_int> {
        // SAFETY: the call stores a new object.
        let endpoint = unsafe {
            Object::open(|out| call!(self.domain, ops.endpoint(info.raw(), out, null_mut())))
        }?;
        endpoint.bind(&queue.queue, FI_TRANSMIT | FI_RECV)?;
        Ok(endpoint)
    }

    /// Whether the device has 64-bit fetch-add and compare-swap.
    pub fn has_atomics(&self) -> bool {
        let mut limits = fi_atomic_attr { count: 0, size: 0 };
        let domain = self.domain.raw();
        // SAFETY: every table since version 1.5 has this entry, which only fills `limits`.
        unsafe { (*(*domain).ops).query_atomic }.is_some_and(|query| {
            [(FI_SUM, FI_FETCH_ATOMIC), (FI_CSWAP, FI_COMPARE_ATOMIC)].into_iter().all(
                |(op, kind)| {
                    // SAFETY: as above.
                    unsafe { query(domain, FI_UINT64, op, &mut limits, kind) == 0 }
                },
            )
        })
    }

    /// Clears the wake-up of `queue`, and says whether its descriptor may be slept on.
    pub fn may_sleep<T>(&self, queue: &Object<T>) -> bool {
        let fabric = self.fabric.raw();
        // SAFETY: both are open, and the list has the one entry that is stated.
        unsafe {
            (*(*fabric).ops).trywait.is_none_or(|call| call(fabric, &mut queue.fid(), 1) == 0)
        }
    }
}

/// A completion queue.
pub struct Queue {
    pub queue: Object<fid_cq>,
    pub domain: Arc<Domain>,
}

const BATCH: usize = 32;

/// The outcome of one read of a [`Queue`].
pub struct Batch {
    entries: [MaybeUninit<fi_cq_data_entry>; BATCH],
    /// How many of the entries are filled, or the negated error number.
    result: isize,
}

impl Batch {
    pub fn new() -> Self {
        Self { entries: [const { MaybeUninit::uninit() }; BATCH], result: 0 }
    }
}

/// One entry of a [`Queue`].
pub struct Completion {
    pub context: Ptr,
    /// The bytes that a receive has taken.
    pub len: usize,
    pub immediate: Option<u64>,
    pub outcome: Result<(), c_int>,
}

impl Queue {
    pub fn open(domain: &Arc<Domain>, size: usize, wait_obj: c_int) -> Result<Self, c_int> {
        // SAFETY: zero is the default of every attribute, and the call stores a new object.
        let queue = unsafe {
            let mut wanted = fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, wait_obj, ..zeroed() };
            Object::open(|out| call!(domain.domain, ops.cq_open(&mut wanted, out, null_mut())))
        }?;
        Ok(Self { queue, domain: domain.clone() })
    }

    /// Makes progress, and fills `batch`. Returns false if there is nothing to look at.
    #[inline(always)]
    pub fn fetch(&self, batch: &mut Batch) -> bool {
        let entries = batch.entries.as_mut_ptr().cast();
        // SAFETY: there is room for `BATCH` entries of the queue's format.
        batch.result = unsafe { call!(self.queue, ops.read(entries, BATCH)) };
        batch.result != -FI_EAGAIN as isize
    }

    /// Hands the entries of `batch` to `take`, and returns how many there were.
    #[inline(always)]
    pub fn read(&self, batch: &Batch, mut take: impl FnMut(Completion)) -> Result<usize, c_int> {
        let Ok(count) = usize::try_from(batch.result) else {
            return match -batch.result as c_int {
                FI_EAGAIN | libc::EINTR => Ok(0),
                FI_EAVAIL => Ok(self.read_error().map(take).map_or(0, |()| 1)),
                code => Err(code),
            };
        };
        for entry in &batch.entries[..count] {
            // SAFETY: the provider filled `count` entries.
            let entry = unsafe { entry.assume_init_ref() };
            // Some providers also mark the writer's own completion with `FI_REMOTE_CQ_DATA`.
            let arrived = entry.flags & FI_REMOTE_CQ_DATA != 0 && entry.flags & FI_WRITE == 0;
            let immediate = arrived.then_some(entry.data);
            take(Completion {
                context: entry.op_context,
                len: entry.len,
                immediate,
                outcome: Ok(()),
            });
        }
        Ok(count)
    }

    #[cold]
    fn read_error(&self) -> Option<Completion> {
        // SAFETY: an all-zero entry is valid, and asks for no copy of the provider's details. The
        // second one is room for the fields that later versions append.
        let [entry, _] = unsafe {
            let mut entries: [fi_cq_err_entry; 2] = zeroed();
            (call!(self.queue, ops.readerr(entries.as_mut_ptr(), 0)) > 0).then_some(entries)?
        };
        Some(Completion {
            context: entry.op_context,
            len: 0,
            immediate: None,
            outcome: Err(entry.err.abs()),
        })
    }
}
