//! Offers, FINs, direct transfers, and the calls that test requests.
//!
//! A post and the note of it in its request are one step, since another thread may take its event.

use std::ffi::{c_int, c_void};

use api::internal::c::{Exclusive, check_parts, error};
use api::{Error, ErrorKind, Notify, PeerState, RemoteAddress, Result};

use crate::abi::{
    ANY_SOURCE, Array, Descriptor, ERROR, OK, Out, REQ_COMPLETED, Status, rank, rank_or_any,
    required,
};
use crate::endpoint::CEndpoint;
use crate::errors::{guard, guard_code, report};
use crate::heap;
use crate::library::{Library, library};
use crate::memory::{Held, unregistered};
use crate::notes::{ANNOUNCEMENT, DONE, FIN, Note, TO_READ, TO_WRITE, Wanted};
use crate::requests::{Request, Requests, Role};
use crate::transfer::{Direction, Place};

const UNREGISTERED: c_int = -1;
const OUT_OF_BOUNDS: c_int = -2;
const TEST_FAILED: c_int = -1;
const TEST_UNKNOWN: c_int = 1;

type Handle = Out<u64>;

/// The library, once `request` is known to have a place, which holds "none" until it is made.
fn begin(request: Handle) -> Result<&'static Library> {
    request.set(0);
    library().and_then(|library| request.require("request").map(|()| library))
}

/// The same, once there is memory for a new request.
fn begin_new(request: Handle) -> Result<&'static Library> {
    begin(request).and_then(|library| heap::check_room().map(|()| library))
}

/// Reports `error` with a code of the classic interface's own.
fn with_code(code: c_int, error: &Error) -> Result<c_int> {
    report(error);
    Ok(code)
}

fn tell(inside: &mut Exclusive<'_>, peer: usize, note: &Note) -> Result<()> {
    Direction::Put.post_parts(inside, peer, &[], Notify::NONE.with_remote_bytes(note.bytes()))
}

fn offer(
    kind: u8,
    proc: c_int,
    start: usize,
    size: u64,
    tag: c_int,
    request: Handle,
) -> Result<()> {
    let Library { first: endpoint, index, .. } = begin_new(request)?;
    let found = index.find(start, size).map(|found| found.key);
    let key = found.or((size == 0).then_some([0; 2])).ok_or_else(|| unregistered(start, size))?;
    let peer = match (kind, proc) {
        (TO_WRITE, ANY_SOURCE) => {
            take(endpoint, ("photon_post_recv_buffer_rdma", ANNOUNCEMENT), proc, None, tag)?.0
        }
        _ => rank(proc),
    };
    endpoint.enter(|deferred, inside| {
        let note = Note::new(kind, deferred.requests.next_handle());
        tell(inside, peer, &Note { tag, address: start as u64, size, key, ..note })?;
        request.set(deferred.requests.insert(Request::new(Role::Offer, peer, tag, size)));
        Ok(())
    })
}

/// Waits for the oldest note that matches.
fn take(
    endpoint: &CEndpoint,
    (call, kind): (&'static str, u8),
    proc: c_int,
    size: Option<u64>,
    tag: c_int,
) -> Result<(usize, Note)> {
    let from = rank_or_any(proc);
    from.map_or(Ok(()), |peer| endpoint.enter(|_, inside| watch(inside, peer)))?;
    let wanted = Wanted { kind, peer: from, size, tag: (tag >= 0).then_some(tag) };
    endpoint.wait_for((call, from), |deferred| match (deferred.requests.notes.take(wanted), from) {
        (None, Some(peer)) => deferred.check_present(peer).map(|()| None),
        (found, _) => Ok(found),
    })
}

/// Contacts `peer`, since only then does its death come to light.
fn watch(inside: &mut Exclusive<'_>, peer: usize) -> Result<()> {
    if inside.peer_state(peer)? == PeerState::Untouched {
        // If it has gone already, the offers that it left still count.
        let _ = start(inside, Direction::Put, peer, &[], 0, Notify::NONE);
    }
    Ok(())
}

fn take_offer(
    call: (&'static str, u8),
    proc: c_int,
    size: Option<u64>,
    tag: c_int,
    request: Handle,
) -> Result<()> {
    let endpoint = &begin_new(request)?.first;
    let (peer, note) = take(endpoint, call, proc, size, tag)?;
    let taken = Request::new(Role::Taken(Box::new(note)), peer, note.tag, note.size);
    request.set(endpoint.edit(|deferred| deferred.requests.insert(taken)));
    Ok(())
}

/// The peer and the offer of a request that owes a FIN.
fn taken(requests: &mut Requests, handle: u64, proc: c_int) -> Result<(usize, Note)> {
    match *requests.get(handle)? {
        Request { role: Role::Taken(ref note), peer, .. } => match rank_or_any(proc) {
            Some(other) if other != peer => {
                Err(error!(InvalidArgument, "request {handle} is with rank {peer}, not {proc}"))
            }
            _ => Ok((peer, **note)),
        },
        _ => Err(error!(
            InvalidArgument,
            "request {handle} is not from photon_wait_recv_buffer_rdma or \
             photon_wait_send_buffer_rdma, or its FIN has been sent"
        )),
    }
}

fn descriptor(note: &Note, offset: u64) -> Descriptor {
    Descriptor {
        address: note.address.wrapping_add(offset) as usize,
        size: note.size,
        key: note.key,
    }
}

/// Posts an operation whose end the request `handle` is told of.
fn start(
    inside: &mut Exclusive<'_>,
    direction: Direction,
    peer: usize,
    parts: &[(Held, RemoteAddress)],
    handle: u64,
    notify: Notify<'_>,
) -> Result<()> {
    let done = Note::new(DONE, handle);
    let parts: Vec<_> = parts.iter().map(|(held, place)| (held.clone(), *place, None)).collect();
    direction.post_parts(inside, peer, &parts, notify.with_local_bytes(done.bytes()))
}

/// Posts an operation as a request of its own.
fn start_plain(
    endpoint: &CEndpoint,
    direction: Direction,
    request: Request,
    parts: &[(Held, RemoteAddress)],
    notify: Notify<'_>,
) -> Result<u64> {
    endpoint.enter(|deferred, inside| {
        start(inside, direction, request.peer, parts, deferred.requests.next_handle(), notify)?;
        let handle = deferred.requests.insert(request);
        deferred.requests.add_operation(handle);
        Ok(handle)
    })
}

fn hold(library: &Library, start: usize, size: u64) -> Result<Option<Held>> {
    let local = Descriptor { address: start, ..Descriptor::default() };
    (size > 0).then(|| Held::new(library, &local, size)).transpose()
}

fn transfer_offered(
    direction: Direction,
    (handle, proc): (u64, c_int),
    (local, size): (usize, u64),
    offset: u64,
) -> Result<c_int> {
    let library = library()?;
    let code = |of_get| if direction == Direction::Get { of_get } else { ERROR };
    let held = match hold(library, local, size) {
        Ok(held) => held,
        Err(error) => return with_code(code(UNREGISTERED), &error),
    };
    library.first.enter(|deferred, inside| {
        let (peer, note) = taken(&mut deferred.requests, handle, proc)?;
        if offset.checked_add(size).is_none_or(|end| end > note.size) {
            let error = error!(
                OutOfBounds,
                "{size} bytes at offset {offset} do not fit the {} that rank {peer} offered",
                note.size
            );
            return with_code(code(OUT_OF_BOUNDS), &error.with_peer(peer));
        }
        let part = held.clone().map(|held| (held, descriptor(&note, offset).place()));
        start(inside, direction, peer, part.as_slice(), handle, Notify::NONE)?;
        deferred.requests.get(handle)?.size = size;
        deferred.requests.add_operation(handle);
        Ok(OK)
    })
}

fn transfer_direct(
    direction: Direction,
    proc: c_int,
    (locals, sizes, remotes): (&[usize], &[u64], &[Place<'_>]),
    request: Handle,
) -> Result<c_int> {
    let library = begin_new(request)?;
    let mut held = Vec::new();
    for ((&local, &size), &remote) in locals.iter().zip(sizes).zip(remotes) {
        match hold(library, local, size) {
            Ok(Some(local)) => held.push((local, required(remote, "rbuf")?.place())),
            Ok(None) => {}
            Err(error) => return with_code(UNREGISTERED, &error),
        }
    }
    let plain = Request::new(Role::Plain, rank(proc), 0, sizes.iter().sum());
    request.set(start_plain(&library.first, direction, plain, &held, Notify::NONE)?);
    Ok(OK)
}

/// Defines the calls that are alike for a buffer to write and one to read.
macro_rules! calls {
    ($kind:ident, $direction:ident: $offer:ident, $offered:ident, $direct:ident, $vectored:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $offer(
            proc: c_int,
            start: *mut c_void,
            size: u64,
            tag: c_int,
            request: Handle,
        ) -> c_int {
            guard(|| offer($kind, proc, start as usize, size, tag, request))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $offered(
            request: u64,
            proc: c_int,
            start: *mut c_void,
            size: u64,
            _tag: c_int,
            offset: u64,
        ) -> c_int {
            let local = (start as usize, size);
            guard_code(|| transfer_offered(Direction::$direction, (request, proc), local, offset))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $direct(
            proc: c_int,
            start: *mut c_void,
            size: u64,
            remote: Place<'_>,
            _flags: c_int,
            request: Handle,
        ) -> c_int {
            let part = (&[start as usize][..], &[size][..], &[remote][..]);
            guard_code(|| transfer_direct(Direction::$direction, proc, part, request))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $vectored(
            proc: c_int,
            starts: Array<usize>,
            sizes: Array<u64>,
            remotes: Array<Place<'_>>,
            count: c_int,
            _flags: c_int,
            request: Handle,
        ) -> c_int {
            guard_code(|| {
                begin(request)?;
                check_parts(count as usize)?;
                let count = count as u64;
                let (starts, sizes) = (starts.get(count, "ptr")?, sizes.get(count, "size")?);
                let parts = (starts, sizes, remotes.get(count, "rbuf")?);
                transfer_direct(Direction::$direction, proc, parts, request)
            })
        }
    };
}

calls!(TO_WRITE, Put: photon_post_recv_buffer_rdma, photon_post_os_put, photon_post_os_put_direct,
    photon_post_os_putv_direct);
calls!(TO_READ, Get: photon_post_send_buffer_rdma, photon_post_os_get, photon_post_os_get_direct,
    photon_post_os_getv_direct);

#[unsafe(no_mangle)]
extern "C" fn photon_wait_recv_buffer_rdma(
    proc: c_int,
    _size: u64,
    tag: c_int,
    request: Handle,
) -> c_int {
    guard(|| take_offer(("photon_wait_recv_buffer_rdma", TO_WRITE), proc, None, tag, request))
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_send_buffer_rdma(
    proc: c_int,
    size: u64,
    tag: c_int,
    request: Handle,
) -> c_int {
    guard(|| {
        take_offer(
            ("photon_wait_send_buffer_rdma", TO_READ),
            proc,
            (size != u64::MAX).then_some(size),
            tag,
            request,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_post_send_request_rdma(
    proc: c_int,
    size: u64,
    tag: c_int,
    request: Handle,
) -> c_int {
    guard(|| {
        let endpoint = &begin_new(request)?.first;
        let note = Note { tag, size, ..Note::new(ANNOUNCEMENT, 0) };
        let plain = Request::new(Role::Plain, rank(proc), tag, size);
        let notify = Notify::NONE.with_remote_bytes(note.bytes());
        start_plain(endpoint, Direction::Put, plain, &[], notify).map(|handle| request.set(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_send_request_rdma(tag: c_int) -> c_int {
    guard(|| {
        take(
            &library()?.first,
            ("photon_wait_send_request_rdma", ANNOUNCEMENT),
            ANY_SOURCE,
            None,
            tag,
        )
        .map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_buffer_remote(request: u64, buffer: Out<Descriptor>) -> c_int {
    guard(|| {
        let endpoint = &library()?.first;
        buffer.require("ret_buf")?;
        let (_, note) =
            endpoint.edit(|deferred| taken(&mut deferred.requests, request, ANY_SOURCE))?;
        buffer.set(descriptor(&note, 0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_send_FIN(request: u64, proc: c_int, flags: c_int) -> c_int {
    guard(|| {
        library()?.first.enter(|deferred, inside| {
            let (peer, note) = taken(&mut deferred.requests, request, proc)?;
            let fin = Note::new(FIN, note.request);
            match inside.fence(peer).and_then(|()| tell(inside, peer, &fin)) {
                Err(error) if error.is_busy() => Err(error),
                sent => {
                    let free = sent.is_err() || flags & REQ_COMPLETED != 0;
                    deferred.requests.fin_sent(request, free);
                    sent
                }
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_test(
    request: u64,
    flag: Out<c_int>,
    kind: Out<c_int>,
    status: Out<Status>,
) -> c_int {
    guard_code(|| {
        flag.set(0);
        let endpoint = &library()?.first;
        if let Err(error) = flag.require("flag") {
            return with_code(TEST_FAILED, &error);
        }
        let ended = endpoint.try_for(|deferred| {
            kind.set(deferred.requests.get(request)?.kind());
            deferred.requests.report(request)
        });
        match ended {
            Ok(None) => Ok(OK),
            Ok(Some(mut ended)) => {
                ended.status.error = if ended.result.is_ok() { OK } else { ERROR };
                status.set(ended.status);
                flag.set(ended.result.is_ok().into());
                ended.result.map_or_else(|error| with_code(TEST_FAILED, &error), |()| Ok(OK))
            }
            Err(error) if error.kind() == ErrorKind::Exhausted => with_code(TEST_FAILED, &error),
            Err(error) => {
                flag.set(-1);
                with_code(TEST_UNKNOWN, &error)
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait(request: u64) -> c_int {
    guard(|| {
        let endpoint = &library()?.first;
        let peer = endpoint.edit(|deferred| deferred.requests.get(request).map(|it| it.peer))?;
        endpoint
            .wait_for(("photon_wait", Some(peer)), |deferred| deferred.requests.report(request))?
            .result
    })
}

fn wait_any(ends_with_fin: bool, peer: Out<c_int>, request: Handle) -> Result<()> {
    let call = if ends_with_fin { "photon_wait_any_ledger" } else { "photon_wait_any" };
    let ended = begin(request)?
        .first
        .wait_for((call, None), |deferred| deferred.requests.report_any(ends_with_fin))?;
    peer.set(ended.peer as c_int);
    request.set(ended.handle);
    ended.result
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_any(peer: Out<c_int>, request: Handle) -> c_int {
    guard(|| wait_any(false, peer, request))
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_any_ledger(peer: Out<c_int>, request: Handle) -> c_int {
    guard(|| wait_any(true, peer, request))
}

#[unsafe(no_mangle)]
extern "C" fn photon_probe_ledger(
    proc: c_int,
    flag: Out<c_int>,
    ledger: c_int,
    status: Out<Status>,
) -> c_int {
    guard(|| {
        flag.set(0);
        let (endpoint, from) = (&library()?.first, rank_or_any(proc));
        flag.require("flag")?;
        from.map(|peer| endpoint.shared.peer_state(peer)).transpose()?;
        let kind = *[TO_READ, TO_WRITE].get(ledger as usize).ok_or_else(|| {
            error!(
                InvalidArgument,
                "type is {ledger}, not PHOTON_SEND_LEDGER or PHOTON_RECV_LEDGER"
            )
        })?;
        let wanted = Wanted { kind, peer: from, size: None, tag: None };
        if let Some((peer, note)) =
            endpoint.try_for(|deferred| Ok(deferred.requests.notes.peek(wanted)))?
        {
            status.set(Status::new(peer, note.request, note.size, note.tag));
            flag.set(1);
        }
        Ok(())
    })
}
