//! The exported functions. Handles and out-pointers are references, which C passes as pointers.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::nic::{COMPARE_SWAP, FETCH_ADD, GET, Nic, PUT, Post, Region};
use crate::queue::{FAILED, Queue, RECOVERABLE, Role, UNREACHABLE};
use crate::{PTAG, misuse};

const SUCCESS: i32 = 0;
const NOT_DONE: i32 = 1;
const INVALID_PARAM: i32 = 2;
const ERROR_RESOURCE: i32 = 3;
const PERMISSION_ERROR: i32 = 5;
const DESCRIPTOR_ERROR: i32 = 6;
const ALIGNMENT_ERROR: i32 = 7;
const INVALID_STATE: i32 = 8;
const NO_MATCH: i32 = 9;
const SIZE_ERROR: i32 = 10;
const TRANSACTION_ERROR: i32 = 11;

const NIC_ADDRESS: u32 = 0x1c7;
const ERR_NO_KILL: u32 = 8;
const GLOBAL_EVENT: u64 = 2;
const REMOTE_EVENT: u64 = 4;
const LARGEST_FMA: u64 = 64 << 10;

struct Cdm {
    instance: u32,
    ptag: u8,
    cookie: u32,
    nic: Option<Arc<Nic>>,
}

struct Cq {
    nic: *const Nic,
    queue: Arc<Queue>,
    endpoints: Cell<usize>,
}

struct Ep {
    cq: &'static Cq,
    peer: Option<u32>,
    local_data: u32,
    remote_data: u32,
}

/// A post descriptor, read by the offsets of its fields.
#[repr(C, align(8))]
struct Descriptor([u8; 184]);

impl Descriptor {
    fn field(&self, offset: usize, size: usize) -> u64 {
        self.0[offset..offset + size].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }
}

/// A thread's stay inside a NIC handle.
struct Inside<'a>(&'a Nic);

fn enter(nic: &Nic) -> Inside<'_> {
    if nic.entered.swap(true, SeqCst) {
        misuse("two threads use one NIC handle at once");
    }
    Inside(nic)
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.entered.store(false, SeqCst);
    }
}

impl Cq {
    fn enter(&self) -> Inside<'_> {
        // SAFETY: `GNI_CdmDestroy` checks that no queue outlives its NIC.
        enter(unsafe { &*self.nic })
    }
}

thread_local!(static DOOMED: Cell<u32> = const { Cell::new(0) });

/// Not part of uGNI: the calling thread's next `count` posts fail, recoverably.
#[unsafe(no_mangle)]
extern "C" fn standin_fail_next(count: u32) {
    DOOMED.set(count);
}

thread_local!(static PINNABLE: Cell<u64> = const { Cell::new(u64::MAX) });

/// Not part of uGNI: the calling thread can register no more than `bytes` at once.
#[unsafe(no_mangle)]
extern "C" fn standin_pin_at_most(bytes: u32) {
    PINNABLE.set(bytes.into());
}

fn give<T>(out: &mut T, value: T) -> i32 {
    *out = value;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_GetVersion(version: &mut u32) -> i32 {
    give(version, 0x005c_0000)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_GetDeviceType(kind: &mut i32) -> i32 {
    give(kind, 1)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_GetPtag(device: u32, _cookie: u32, ptag: &mut u8) -> i32 {
    if device == 0 { give(ptag, PTAG) } else { INVALID_PARAM }
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CdmGetNicAddress(device: u32, address: &mut u32, cpu: &mut u32) -> i32 {
    *cpu = 0;
    if device == 0 { give(address, NIC_ADDRESS) } else { NO_MATCH }
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CdmCreate(
    instance: u32,
    ptag: u8,
    cookie: u32,
    modes: u32,
    cdm: &mut *mut Cdm,
) -> i32 {
    if modes & ERR_NO_KILL == 0 {
        misuse("without ERR_NO_KILL, a network error kills the process");
    }
    if instance >> 24 != 0 || (modes & 7).count_ones() > 1 {
        return INVALID_PARAM;
    }
    give(cdm, Box::into_raw(Box::new(Cdm { instance, ptag, cookie, nic: None })))
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CdmAttach(
    cdm: &mut Cdm,
    device: u32,
    address: &mut u32,
    nic: &mut *const Nic,
) -> i32 {
    if device != 0 && device != u32::MAX {
        return NO_MATCH;
    }
    if cdm.ptag != PTAG {
        return PERMISSION_ERROR;
    }
    let Ok(attached) = Nic::attach(cdm.cookie, cdm.instance) else { return INVALID_STATE };
    *nic = Arc::as_ptr(cdm.nic.insert(Arc::new(attached)));
    give(address, NIC_ADDRESS)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CdmDestroy(cdm: Box<Cdm>) -> i32 {
    let used =
        |nic: Arc<Nic>| Arc::strong_count(&nic) > 1 || !nic.memory.0.lock().unwrap().is_empty();
    if cdm.nic.is_some_and(used) {
        misuse("a domain is destroyed before its queues and registrations");
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CqCreate(
    nic: *const Nic,
    entries: u32,
    delay: u32,
    mode: u32,
    handler: *const c_void,
    _context: *const c_void,
    cq: &mut *mut Cq,
) -> i32 {
    if entries == 0 || delay != 0 || mode != 0 || !handler.is_null() {
        return INVALID_PARAM;
    }
    // SAFETY: the handle came from `Arc::as_ptr`, and its domain lives.
    unsafe { Arc::increment_strong_count(nic) };
    let queue = Arc::<Queue>::default();
    queue.lock().capacity = entries as usize;
    give(cq, Box::into_raw(Box::new(Cq { nic, queue, endpoints: Cell::new(0) })))
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CqDestroy(cq: Box<Cq>) -> i32 {
    if cq.endpoints.get() > 0 {
        Box::leak(cq);
        return ERROR_RESOURCE;
    }
    // SAFETY: this undoes the increment in `GNI_CqCreate`.
    unsafe { Arc::decrement_strong_count(cq.nic) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CqGetEvent(cq: &Cq, entry: &mut u64) -> i32 {
    let (_inside, mut queue) = (cq.enter(), cq.queue.lock());
    if queue.overrun {
        return ERROR_RESOURCE;
    }
    let Some(next) = queue.entries.pop_front() else { return NOT_DONE };
    *entry = next;
    if next & FAILED == 0 { SUCCESS } else { TRANSACTION_ERROR }
}

#[unsafe(no_mangle)]
extern "C" fn GNI_GetCompleted(cq: &Cq, entry: u64, descriptor: &mut usize) -> i32 {
    let _inside = cq.enter();
    *descriptor = cq.queue.lock().posted.remove(&(entry >> 32 & 0xff_ffff)).unwrap_or(0);
    match (*descriptor, entry & FAILED) {
        (0, _) => DESCRIPTOR_ERROR,
        (_, 0) => SUCCESS,
        _ => TRANSACTION_ERROR,
    }
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CqErrorStr(entry: u64, buffer: *mut u8, len: u32) -> i32 {
    let text = match entry & (RECOVERABLE | UNREACHABLE) {
        RECOVERABLE => c"a packet was dropped",
        UNREACHABLE => c"the response timed out",
        _ => c"the memory handle is not valid",
    };
    let text = text.to_bytes_with_nul();
    if text.len() > len as usize {
        return SIZE_ERROR;
    }
    // SAFETY: the caller's buffer has `len` bytes.
    unsafe { buffer.copy_from(text.as_ptr(), text.len()) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_CqErrorRecoverable(entry: u64, recoverable: &mut u32) -> i32 {
    if entry & FAILED == 0 {
        return INVALID_STATE;
    }
    give(recoverable, u32::from(entry & RECOVERABLE != 0))
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_get_rem_inst_id(entry: u64) -> u64 {
    entry & 0xffff_ffff
}

#[unsafe(no_mangle)]
extern "C" fn GNI_EpCreate(nic: &Nic, cq: &'static Cq, ep: &mut *mut Ep) -> i32 {
    let _inside = enter(nic);
    if !std::ptr::eq(nic, cq.nic) || !cq.queue.lock().take_role(Role::Source) {
        return INVALID_PARAM;
    }
    cq.endpoints.update(|count| count + 1);
    give(ep, Box::into_raw(Box::new(Ep { cq, peer: None, local_data: 0, remote_data: 0 })))
}

#[unsafe(no_mangle)]
extern "C" fn GNI_EpBind(ep: &mut Ep, address: u32, instance: u32) -> i32 {
    let _inside = ep.cq.enter();
    if address != NIC_ADDRESS || ep.peer.is_some() {
        return INVALID_PARAM;
    }
    give(&mut ep.peer, Some(instance))
}

#[unsafe(no_mangle)]
extern "C" fn GNI_EpSetEventData(ep: &mut Ep, local: u32, remote: u32) -> i32 {
    ep.local_data = local & 0xff_ffff;
    give(&mut ep.remote_data, remote)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_EpUnbind(ep: &mut Ep) -> i32 {
    let _inside = ep.cq.enter();
    ep.peer.take().map_or(INVALID_PARAM, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_EpDestroy(ep: Box<Ep>) -> i32 {
    let _inside = ep.cq.enter();
    ep.cq.endpoints.update(|count| count - 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_MemRegister(
    nic: &Nic,
    start: u64,
    len: u64,
    cq: Option<&Cq>,
    flags: u32,
    vmdh: u32,
    handle: &mut [u64; 2],
) -> i32 {
    let _inside = enter(nic);
    let fits = |cq: &Cq| std::ptr::eq(nic, cq.nic) && cq.queue.lock().take_role(Role::Destination);
    if start == 0 || len == 0 || flags > 1 || vmdh != u32::MAX || !cq.is_none_or(fits) {
        return INVALID_PARAM;
    }
    if len > PINNABLE.get() {
        return ERROR_RESOURCE;
    }
    *handle = [fastrand::u64(..), fastrand::u64(..)];
    let events = cq.map(|cq| cq.queue.clone());
    nic.memory
        .0
        .lock()
        .unwrap()
        .insert(*handle, Region { start, len, read_only: flags == 1, events });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn GNI_MemDeregister(nic: &Nic, handle: &[u64; 2]) -> i32 {
    if nic.process != std::process::id() {
        misuse("a forked child releases its parent's memory");
    }
    let _inside = enter(nic);
    nic.memory.0.lock().unwrap().remove(handle).map_or(INVALID_PARAM, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_PostFma(ep: &Ep, descriptor: &Descriptor) -> i32 {
    let action = match (descriptor.field(36, 4), descriptor.field(136, 4)) {
        _ if descriptor.field(96, 8) > LARGEST_FMA => return SIZE_ERROR,
        (3, _) => PUT,
        (5, _) => GET,
        (6, 0x008) => FETCH_ADD,
        (6, 0x00d) => COMPARE_SWAP,
        _ => return INVALID_PARAM,
    };
    post(ep, descriptor, action)
}

#[unsafe(no_mangle)]
extern "C" fn GNI_PostRdma(ep: &Ep, descriptor: &Descriptor) -> i32 {
    match descriptor.field(36, 4) {
        _ if descriptor.field(112, 8) != &raw const *ep.cq as u64 => INVALID_PARAM,
        _ if descriptor.field(96, 8) >> 32 != 0 => SIZE_ERROR,
        1 => post(ep, descriptor, PUT),
        2 => post(ep, descriptor, GET),
        _ => INVALID_PARAM,
    }
}

fn post(ep: &Ep, descriptor: &Descriptor, action: u64) -> i32 {
    let (Inside(nic), word) = (&ep.cq.enter(), |offset| descriptor.field(offset, 8));
    let (local, remote, len, cq_mode) = (word(48), word(72), word(96), descriptor.field(40, 2));
    let place = ([word(56), word(64)], local, len);
    let Some(instance) = ep.peer else { return INVALID_PARAM };
    let (aligned, sized) = match action {
        PUT => (true, true),
        GET => ((local | remote | len) % 4 == 0, len > 0),
        _ => ((local | remote) % 8 == 0, len == 8),
    };
    if !aligned {
        return ALIGNMENT_ERROR;
    }
    if !sized || cq_mode & !REMOTE_EVENT != GLOBAL_EVENT || nic.memory.with(place, |_| ()).is_none()
    {
        return INVALID_PARAM;
    }
    if fastrand::u8(..32) == 0 {
        return ERROR_RESOURCE;
    }
    let (mut queue, address) = (ep.cq.queue.lock(), &raw const *descriptor as usize);
    if queue.posted.values().any(|&held| held == address) {
        misuse("a descriptor is posted again before it was handed back");
    }
    queue.posts += 1;
    let number = queue.posts & 0xff_ffff;
    queue.posted.insert(number, address);
    drop(queue);
    let (first, second) = match action {
        PUT => (cq_mode & REMOTE_EVENT, ep.remote_data.into()),
        _ => (word(144), word(152)),
    };
    let post = Post {
        request: [action, word(80), word(88), remote, len, first, second],
        local: place,
        doomed: DOOMED.replace(DOOMED.get().saturating_sub(1)) > 0 || fastrand::u8(..50) == 0,
        queue: ep.cq.queue.clone(),
        entry: number << 32 | u64::from(ep.local_data),
    };
    nic.post(instance, post);
    SUCCESS
}
