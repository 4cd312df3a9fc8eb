//! Each form of an 8-byte put, beside the posted form on an `Endpoint`.
//!
//! Rank 0 fills the slots of rank 1's inbox, and only that is timed: a batch fits the ledger, so no
//! put waits. Rank 1 takes the ids meanwhile, and then checks every slot.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Result, ensure};
use libloading::Library;
use photon::{
    AsyncEndpoint, Config, Event, Filter, Group, Notify, Operations, Photon, RemoteRegion,
};

use crate::{Comparison, median};

const ROUNDS: usize = 100;
const BATCHES: usize = 40;
const SLOTS: u64 = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Posted,
    Blocking,
    Shared,
    Async,
    C,
}

/// The job, for the C library's exchange.
static PHOTON: OnceLock<Photon> = OnceLock::new();

extern "C" fn allgather(_: *mut c_void, mine: *const u8, all: *mut u8, len: c_int) -> c_int {
    // SAFETY: the library passes this rank's block.
    let mine = unsafe { std::slice::from_raw_parts(mine, len as usize) };
    let Some(Ok(blocks)) = PHOTON.get().map(|photon| photon.allgather_bytes(mine)) else {
        return 1;
    };
    let blocks = blocks.concat();
    // SAFETY: it has room for every rank's.
    unsafe { all.copy_from(blocks.as_ptr(), blocks.len()) };
    0
}

/// Each put's value and slot. The compiler knows no more of them than it would in a program.
fn puts(first: u64) -> impl Iterator<Item = (u64, usize)> {
    (first..first + black_box(SLOTS)).zip((0..).step_by(8))
}

fn notify<const IDS: bool>(value: u64) -> Notify<'static> {
    if IDS { Notify::remote(value) } else { Notify::NONE }
}

#[inline(never)]
fn posted<const IDS: bool>(
    endpoint: &mut impl Operations,
    to: &RemoteRegion,
    first: u64,
) -> Result<()> {
    for (value, slot) in puts(first) {
        endpoint.put_with_completion(1, &[value], to.at(slot), notify::<IDS>(value))?;
    }
    Ok(())
}

#[inline(never)]
fn blocking(endpoint: &mut impl Operations, to: &RemoteRegion, first: u64) -> Result<()> {
    for (value, slot) in puts(first) {
        endpoint.put(1, &[value], to.at(slot))?;
    }
    Ok(())
}

/// Returns the nanoseconds that it took, the runtime's own start and end aside.
async fn awaited<const IDS: bool>(
    endpoint: &AsyncEndpoint,
    to: &RemoteRegion,
    first: u64,
) -> Result<u128> {
    let start = Instant::now();
    for (value, slot) in puts(first) {
        match IDS {
            true => {
                endpoint
                    .put_with_completion(1, &[value], to.at(slot), Notify::remote(value))
                    .await?
            }
            false => endpoint.put(1, &[value], to.at(slot)).await?,
        }
    }
    Ok(start.elapsed().as_nanos())
}

/// Waits for so many remote ids, and returns their sum.
#[inline(never)]
fn take(endpoint: &mut impl Operations, count: u64) -> Result<u64> {
    let (mut sum, mut left) = (0, count);
    while left > 0 {
        if let Some(Event::Remote { id, .. }) = endpoint.probe(Filter::ANY)? {
            (sum, left) = (sum + id, left - 1);
        }
    }
    Ok(sum)
}

pub fn run(c_form: &str) -> Result<()> {
    let photon = Photon::init(Config::from_env()?.endpoints(3))?;
    let (photon, rank) = (PHOTON.get_or_init(|| photon.clone()), photon.rank());
    let inbox = photon.alloc(8 * SLOTS as usize)?;
    let to = photon.exchange(&inbox)?[1];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _inside = runtime.enter();
    let (mut sole, mut shared) = (photon.endpoint(0)?, photon.endpoint(1)?.into_shared(0));
    // Rank 1 takes ids in the same way for each Rust form.
    let (tasks, mut of_tasks) = match photon.endpoint(2)? {
        third if rank == 0 => (Some(third.into_async()?), None),
        third => (None, Some(third)),
    };

    type Allgather = extern "C" fn(*mut c_void, *const u8, *mut u8, c_int) -> c_int;
    // SAFETY: the library is `forms.c`, whose functions have these types.
    let library = unsafe { Library::new(c_form) }?;
    // SAFETY: as above.
    let (open, c_put, c_take, close) = unsafe {
        (
            *library.get::<extern "C" fn(c_int, u64, Allgather) -> *const u64>(b"forms_open")?,
            *library.get::<extern "C" fn(u64, u64, c_int)>(b"forms_put")?,
            *library.get::<extern "C" fn(u64) -> u64>(b"forms_take")?,
            *library.get::<extern "C" fn()>(b"forms_close")?,
        )
    };
    let c_inbox = open(rank as c_int, SLOTS, allgather);

    let mut first = 0;
    let mut batch = |form: Form, ids: bool| -> Result<f64> {
        first += SLOTS;
        sole.barrier(&Group::ALL)?;
        let (start, mut elapsed) = (Instant::now(), None);
        let count = if ids { SLOTS } else { 0 };
        let mut sum = 0;
        match (rank, form, ids, &tasks, &mut of_tasks) {
            (0, Form::Posted, true, ..) => posted::<true>(&mut sole, &to, first)?,
            (0, Form::Posted, false, ..) => posted::<false>(&mut sole, &to, first)?,
            (0, Form::Blocking, ..) => blocking(&mut sole, &to, first)?,
            (0, Form::Shared, true, ..) => posted::<true>(&mut shared, &to, first)?,
            (0, Form::Shared, false, ..) => posted::<false>(&mut shared, &to, first)?,
            (0, Form::C, ..) => c_put(first, SLOTS, ids.into()),
            (0, _, true, Some(tasks), _) => {
                elapsed = Some(runtime.block_on(awaited::<true>(tasks, &to, first))?)
            }
            (0, _, false, Some(tasks), _) => {
                elapsed = Some(runtime.block_on(awaited::<false>(tasks, &to, first))?)
            }
            (_, Form::Shared, ..) => sum = take(&mut shared, count)?,
            (_, Form::Async, _, _, Some(endpoint)) => sum = take(endpoint, count)?,
            (_, Form::C, ..) => sum = c_take(count),
            _ => sum = take(&mut sole, count)?,
        }
        let elapsed = elapsed.unwrap_or(start.elapsed().as_nanos());
        sole.barrier(&Group::ALL)?;
        if rank == 1 {
            let slots = if form == Form::C { c_inbox } else { inbox.as_ptr().cast() };
            // SAFETY: the inbox has that many words, and nothing writes them until the next barrier.
            let slots = unsafe { std::slice::from_raw_parts(slots, SLOTS as usize) };
            ensure!(slots.iter().copied().eq(first..first + SLOTS), "a put's bytes are wrong");
            ensure!(sum == slots[..count as usize].iter().sum::<u64>(), "a put's id is wrong");
        }
        Ok(elapsed as f64 / SLOTS as f64)
    };
    let forms = [
        (Form::Blocking, "blocking"),
        (Form::Shared, "shared"),
        (Form::Async, "async"),
        (Form::C, "C"),
    ];
    for (ids, kind) in [(true, "a remote id"), (false, "no id")] {
        // A blocking put has no ids.
        for &(form, name) in &forms[usize::from(ids)..] {
            let comparison = Comparison::of(ROUNDS, |way| {
                let times = (0..BATCHES).map(|_| batch([form, Form::Posted][way], ids));
                Ok(median(times.collect::<Result<Vec<_>>>()?.into_iter()))
            })?;
            if rank == 0 {
                comparison.print(&format!("{name} put, {kind}"), "posted", Some(1.0 / 1.2));
            }
        }
    }
    close();
    // The C library has handlers that run at exit.
    std::mem::forget(library);
    Ok(photon.finalize()?)
}
