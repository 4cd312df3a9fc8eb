//! Callers that are no rank, and bytes that are no record. A trial turns only to the sockets and
//! the memory that its own ranks hold.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use photon::PeerState;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketType, sockopt};

use super::prelude::*;

/// The sockets, opened since `before` was listed, that anybody can turn to.
pub(super) fn listeners(before: &[RawFd]) -> Vec<(SocketType, SocketAddrAny)> {
    let describe = |number| {
        // SAFETY: it is only asked about, and a number that was closed meanwhile gives errors.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let (kind, address) = (sockopt::socket_type(socket).ok()?, net::getsockname(socket).ok()?);
        let families = [AddressFamily::UNIX, AddressFamily::INET, AddressFamily::INET6];
        let bound = match std::net::SocketAddr::try_from(address.clone()) {
            Ok(address) => address.port() != 0,
            Err(_) => address.addr_len() > 2,
        };
        let open = kind == SocketType::DGRAM || sockopt::socket_acceptconn(socket).ok()?;
        (bound && open && families.contains(&address.address_family())).then_some((kind, address))
    };
    process::descriptors_since(before).into_iter().filter_map(describe).collect()
}

fn call(kind: SocketType, address: &SocketAddrAny) -> OwnedFd {
    let socket = net::socket(address.address_family(), kind, None).unwrap();
    net::connect(&socket, address).unwrap();
    socket
}

/// Each rank calls its own sockets, before first contact and after. Some callers stay silent.
pub fn stray_bytes_on_a_ranks_sockets_do_no_harm(launch: &Launch) {
    let before = process::descriptors();
    let r = &mut launch.join();
    let (listeners, mut callers) = (listeners(&before), Vec::new());
    assert!(!listeners.is_empty() || !r.is_on_shared_memory());
    for turn in 0..2 {
        for (kind, address) in &listeners {
            for len in [0, 1, 8, 24, 32, 33, 64, 4096] {
                let (caller, flags) = (call(*kind, address), SendFlags::NOSIGNAL);
                if len > 0 {
                    let _ = net::send(&caller, &pattern(turn, len), flags | SendFlags::DONTWAIT);
                }
                callers.extend((len % 8 == 0).then_some(caller));
            }
        }
        assert_eq!(r.endpoint.wait(Duration::from_millis(20)), Ok(None));
        work_out(r);
    }
    r.barrier();
}

pub fn with_other_users() -> bool {
    let user = process::USERS[0];
    let allowed = Command::new("/bin/true").uid(user).gid(user).status().is_ok();
    if !allowed {
        crate::missing("root, to change users");
    }
    allowed
}

/// Rank 2 turns into another user after init, and so knows all that an intruder could.
pub fn another_user_cannot_attach(launch: &Launch) {
    assert!(launch.me == 2 || process::become_user(process::USERS[0]));
    assert_says(&launch.try_join(&[]).err().unwrap(), ErrorKind::Unavailable, "or user");

    // SAFETY: it takes a plain number. Root stays the real user, so the change can be undone.
    let borrow_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
    if launch.me == 2 {
        borrow_user(process::USERS[0]);
    }
    let before = process::descriptors();
    let r = &mut launch.join();
    let (inbox, all) = r.expose(8);
    let (_, address) = listeners(&before).into_iter().find(|l| l.0 != SocketType::DGRAM).unwrap();
    let names =
        launch.gather(net::SocketAddrUnix::try_from(address).unwrap().abstract_name().unwrap());
    if r.me == 2 {
        borrow_user(0);
        assert!(process::become_user(process::USERS[1]));
        // It is hung up on before it has said anything, and is given nothing.
        let address = net::SocketAddrUnix::new_abstract_name(&names[0]).unwrap();
        let caller = call(SocketType::SEQPACKET, &address.into());
        sockopt::set_socket_timeout(&caller, sockopt::Timeout::Recv, Some(r.patience)).unwrap();
        assert_eq!(net::recv(&caller, &mut [0; 64], RecvFlags::empty()), Ok((0, 0)));
        r.endpoint.send_datagram(0, "intruder").unwrap();
        assert_eq!(r.endpoint.counters(None).datagrams_unsent, 0);
        let error = r.endpoint.put(0, "intruder", all[0].at(0)).unwrap_err();
        assert_names(&error, ErrorKind::PeerLost, 0);
    }
    r.barrier();
    assert_holds(&inbox, 0, &[0; 8]);
    // This one queues behind the intruder's.
    if r.me == 1 {
        r.endpoint.send_datagram(0, "friend").unwrap();
    } else if r.me == 0 {
        assert!(matches!(r.event(), Event::Datagram { peer: 1, .. }));
    }
    r.barrier();
    if r.me < 2 {
        assert_eq!(r.endpoint.peer_state(2), Ok(PeerState::Untouched));
        r.endpoint.barrier(&Group::new(0..2).unwrap()).unwrap();
    }
}

/// The start and the length of the ring area that this rank writes in its one neighbour's memory:
/// the last part of that file that is mapped here.
fn outbound_ring_area(own_file: &str) -> (usize, usize) {
    let mappings = shared_mappings().into_iter().filter(|mapping| mapping.0 != own_file);
    let (_, _, start, end) = mappings.max().expect("a neighbour's memory");
    (start, end - start)
}

/// The inode, the offset, the start and the end of each mapping of Photon's shared memory.
fn shared_mappings() -> Vec<(String, usize, usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let read = |line: &str| {
        let fields: Vec<_> = line.split([' ', '-']).filter(|field| !field.is_empty()).collect();
        let number = |index: usize| usize::from_str_radix(fields[index], 16).unwrap();
        (fields[6].to_owned(), number(4), number(0), number(1))
    };
    maps.lines().filter(|line| line.contains("memfd:photon")).map(read).collect()
}

/// Rank 2 overwrites its rings in rank 0's memory with what looks like records, and names a real
/// region in them.
pub fn stray_bytes_in_a_ledger_change_nothing_outside_a_region(launch: &Launch) {
    const GUARD: usize = 1 << 14;
    let mut given_up = 0;
    for job in 0..launch.count(60) {
        let mut memory = vec![0u64; 2 * GUARD + 512];
        let r = &mut launch.join();
        let own_file = shared_mappings().remove(0).0;
        // SAFETY: the memory outlives the region, and is read only once that has gone.
        let region = unsafe { r.photon.register(memory[GUARD..].as_mut_ptr().cast(), 4096) };
        let region = region.unwrap();
        let handle = r.photon.exchange(&region).unwrap()[0].key()[0];
        if r.me == 2 {
            r.endpoint.barrier(&Group::new([0, 2]).unwrap()).unwrap();
            scribble(outbound_ring_area(&own_file), handle, job as u64);
            // Its own record spoils one cell, and rings the addressbell.
            let _ = r.endpoint.notify(0, Notify::remote(0));
        } else if r.me == 0 {
            let _ = r.endpoint.barrier(&Group::new([0, 2]).unwrap());
        }
        r.barrier();
        if r.me == 0 {
            while r.endpoint.wait(Duration::from_millis(1)).unwrap().is_some() {}
            given_up += usize::from(r.endpoint.peer_state(2) == Ok(PeerState::Lost));
        }
        if r.me < 2 {
            r.endpoint.barrier(&Group::new(0..2).unwrap()).unwrap();
        }
        r.barrier();
        r.photon.finalize().unwrap();
        drop(region);
        assert!(memory[..GUARD].iter().chain(&memory[GUARD + 512..]).all(|&word| word == 0));
    }
    assert!(launch.me != 0 || given_up > 0, "the bytes were never looked at");
}

fn scribble((start, len): (usize, usize), handle: u64, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    // Downwards, so that the reader finds each record whole. The first words hold no record.
    for index in (64..len.min(1 << 16) / 8).rev() {
        let word = if index % 4 == 0 {
            let (kind, len) = (random.u64(..15), random.choice([8, 24, 40, 56, 2000]).unwrap());
            random.u64(..8192) << 32 | len << 16 | kind << 8 | 1
        } else {
            let (near, any) = (random.u64(4000..4200), random.u64(..));
            random.choice([handle, handle, handle, 0, 8, near, near.wrapping_neg(), any]).unwrap()
        };
        let place = std::ptr::with_exposed_provenance_mut::<u64>(start + 8 * index);
        // SAFETY: the word is inside a mapping that peers write at any time anyway.
        unsafe { place.write_volatile(word) };
    }
}
