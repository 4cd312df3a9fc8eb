//! Posts that wait for a receiver that does not probe.

use photon::SharedEndpoint;
use rustix::process::Resource;

use super::prelude::*;

/// Joins, and gives a second endpoint whose backlog has no limit and that has met the other rank.
fn join(launch: &Launch, settings: &[(&str, &str)]) -> (Rank, SharedEndpoint) {
    let r = launch.try_join(&[settings, &[("PHOTON_ENDPOINTS", "2")]].concat()).unwrap();
    let shared = r.photon.endpoint(1).unwrap().into_shared(usize::MAX);
    shared.barrier(&Group::ALL).unwrap();
    (r, shared)
}

#[track_caller]
fn next_id(shared: &SharedEndpoint) -> u64 {
    match shared.next_event(Filter::REMOTE).unwrap() {
        Event::Remote { id, .. } | Event::Message { id, .. } => id,
        event => panic!("{event:?}"),
    }
}

pub fn ranks_that_flush_each_other_go_on(launch: &Launch) {
    const POSTS: usize = 1500;
    const LONG: usize = 3000;
    let (mut r, shared) = join(launch, &[("PHOTON_LEDGER_SIZE", "8K")]);
    let ((inbox, all), other, long) = (r.expose(8 * POSTS + LONG), r.next, pattern(1, LONG));
    let word = |post: usize| all[other].at(8 * post);
    for post in 0..POSTS {
        let (id, value) = (Notify::remote(post as u64), post as u64 + 1);
        match post % 4 {
            0 => shared.put_with_completion(other, &[value], word(post), id),
            1 => shared.atomic_with_completion(other, word(post), AtomicOp::Add(value), id),
            2 => shared.accumulate_with_completion::<u64>(
                other,
                &[value],
                word(post),
                Reduction::Sum,
                id,
            ),
            _ => shared.send(other, &long[..post], post as u64).and_then(|()| {
                shared.put_with_completion(other, &[value], word(post), Notify::NONE)
            }),
        }
        .unwrap();
    }
    shared.put_with_completion(other, &long, word(POSTS), Notify::remote(POSTS as u64)).unwrap();
    r.barrier();
    if launch.round == 0 { shared.flush(other) } else { shared.flush_all() }.unwrap();
    r.barrier();
    assert_holds(&inbox, 8 * POSTS, &long);
    for post in 0..POSTS {
        assert_eq!(inbox.load(8 * post), Ok(post as u64 + 1));
        inbox.store(8 * post, 0u64).unwrap();
    }
    // The ids follow, those of puts and messages in order, and nothing is written again.
    let mut ids: Vec<_> = (0..=POSTS).map(|_| next_id(&shared)).collect();
    assert!(ids.iter().filter(|&id| matches!(id % 4, 0 | 3)).is_sorted());
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..=POSTS as u64));
    assert_holds(&inbox, 0, &[0; 8 * POSTS]);
    r.barrier();
}

pub fn a_flush_passes_long_messages_that_wait_for_the_program(launch: &Launch) {
    const LEN: usize = 600_000;
    let r = &mut launch.try_join(&[("PHOTON_MAX_MESSAGE", "1M")]).unwrap();
    let ((inbox, all), other) = (r.expose(8), r.next);
    // The receiver's library can hold the first, but not both.
    for turn in 0..2 {
        r.post(|e| e.send(other, &pattern(turn, LEN), turn as u64));
        r.post(|e| e.put_with_completion(other, &[turn], all[other].at(0), Notify::remote(9)));
        r.endpoint.flush(other).unwrap();
    }
    r.barrier();
    assert_eq!(inbox.load(0), Ok(1usize));
    for turn in 0..2 {
        let Event::Message { data, .. } = r.event() else { panic!("no message came") };
        assert_same(&data, &pattern(turn, LEN));
        assert_eq!(r.remote().id, 9);
    }
    r.barrier();
}

pub fn a_backlog_is_small_and_is_given_back(launch: &Launch) {
    /// For the rings, and for the pages of code that the posts touch.
    const SLACK_KIB: u64 = 1500;
    let (mut r, shared) = join(launch, &[]);
    let ((_inbox, all), posts) = (r.expose(8), 20_000 + r.count(400_000) as u64);
    let before = process::status("RssAnon");
    for id in (0..posts).filter(|_| r.me == 0) {
        match id % 2 {
            0 => shared.put_with_completion(1, &[id], all[1].at(0), Notify::remote(id)).unwrap(),
            _ => shared.send(1, "", id).unwrap(),
        }
    }
    let grown = process::status("RssAnon").saturating_sub(before);
    assert!(grown <= posts * 128 / 1024 + SLACK_KIB, "{posts} posts have taken {grown} KiB");
    r.barrier();
    if r.me == 1 {
        (0..posts).for_each(|id| assert_eq!(next_id(&shared), id));
    } else {
        r.spin(|_| {
            (shared.probe_completion().unwrap().is_none() && shared.outstanding(1) == 0)
                .then_some(())
        });
        r.spin(|_| (process::status("RssAnon") <= before + SLACK_KIB).then_some(()));
    }
    r.barrier();
}

pub fn short_messages_count_their_overhead(launch: &Launch) {
    let (r, shared) = join(launch, &[("PHOTON_MAX_MESSAGE", "256K"), ("PHOTON_LEDGER_SIZE", "8K")]);
    for len in [0, 200] {
        let refused = |id| Some((id, shared.send(r.next, &[7u8; 200][..len], id).err()?));
        let (sent, error) = (0..10_000).find_map(refused).expect("the messages have no bound");
        let (waiting, in_ledger) = ((256 << 10) / (128 + len as u64), 256);
        assert!(
            error.is_busy() && (waiting..=waiting + in_ledger).contains(&sent),
            "{sent}, {error:?}"
        );
        (0..r.gather(sent)[r.next]).for_each(|id| assert_eq!(next_id(&shared), id));
        shared.flush(r.next).unwrap();
        r.barrier();
    }
}

pub fn refused_memory_is_an_error_of_the_post(launch: &Launch) {
    let (mut r, shared) = join(launch, &[]);
    let ((_inbox, all), data) = (r.expose(2000), pattern(3, 2000));
    let put = |id| shared.put_with_completion(1, &data, all[1].at(0), Notify::remote(id));
    let mut sent = 0;
    if r.me == 0 {
        shared.put(1, &data, all[1].at(0)).unwrap();
        process::limit(Resource::As, Some((process::status("VmSize") + (8 << 10)) << 10));
        let (accepted, error) = (0..100_000).find_map(|id| Some((id, put(id).err()?))).unwrap();
        process::limit(Resource::As, None);
        assert_says(&error, ErrorKind::Exhausted, "no memory for a backlog");
        put(accepted).unwrap();
        sent = accepted + 1;
    }
    let sent = r.gather(sent)[0];
    (0..sent).filter(|_| r.me == 1).for_each(|id| assert_eq!(next_id(&shared), id));
    r.barrier();
}
