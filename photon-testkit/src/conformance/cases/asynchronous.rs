//! Tasks of a tokio runtime on an `AsyncEndpoint`.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use photon::{AsyncEndpoint, Group, Reduction, Update};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::collective_forms::{Call, KINDS, check_waiting};
use super::prelude::*;

const SECOND: &[(&str, &str)] = &[("PHOTON_ENDPOINTS", "2")];
const LEN: usize = 70_001;

pub const CASES: &[Case] = &[
    case!(tasks_on_several_threads_await_every_kind_of_operation).once().alone(SECOND),
    case!(a_task_awaits_block_collectives_updates_and_accumulates).once().alone(SECOND),
    case!(tasks_sleep_while_they_wait_for_events_and_room).once().alone(SECOND),
    case!(a_task_revokes_a_group_and_shrinks_it).once().alone(SECOND),
    case!(dropped_futures_lose_nothing).alone(SECOND),
    case!(posted_events_and_finalize_wake_a_task).once().alone(SECOND),
];

/// Runs `work` on endpoint 1, with `threads` workers or else on this thread alone.
fn run(r: &mut Rank, threads: usize, work: impl AsyncFnOnce(&mut Rank, &AsyncEndpoint)) {
    let runtime = match threads {
        0 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    };
    runtime.unwrap().block_on(async {
        let endpoint = r.photon.endpoint(1).unwrap().into_async().unwrap();
        // The timer comes first, so that its wake-up cannot stand in for a lost one.
        let (mut limit, mut work) = (pin!(sleep(r.patience)), pin!(work(r, &endpoint)));
        poll_fn(|cx| {
            assert!(limit.as_mut().poll(cx).is_pending(), "a task is never woken");
            work.as_mut().poll(cx)
        })
        .await;
    });
}

/// A program may return a future that has unrelated borrows, and share it between threads.
fn sending(to: &AsyncEndpoint, text: &str) -> impl Future<Output = photon::Result<()>> + Sync {
    to.send(to.rank(), text, 7)
}

/// Polls a future once, and drops it.
async fn abandon<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(tokio::task::unconstrained(future));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => Poll::Ready(None),
    })
    .await
}

fn tasks_on_several_threads_await_every_kind_of_operation(r: &mut Rank) {
    let ((inbox, all), next, count) = (r.expose(8 + 4 * LEN), r.next, r.count(40));
    run(r, 2, async |r, endpoint| {
        let task = |index: usize| {
            let (endpoint, there) = (endpoint.clone(), all[next]);
            async move {
                let place = there.at(8 + index * LEN);
                for round in 0..count {
                    let data = pattern(index + round, [8, 3000, LEN][round % 3]);
                    let mut back = vec![0; data.len()];
                    endpoint.put(next, &data, place).await.unwrap();
                    endpoint.flush(next).await.unwrap();
                    endpoint.get(next, &mut back, place).await.unwrap();
                    assert_same(&back, &data);
                    endpoint.atomic(next, there.at(0), AtomicOp::Add(1)).await.unwrap();
                }
                endpoint.put_with_completion(next, "x", place, Notify::remote(9)).await.unwrap();
                let event = endpoint.next_event(Filter::REMOTE).await.unwrap();
                assert!(matches!(event, Event::Remote { id: 9, len: 1, .. }), "{event:?}");
            }
        };
        JoinSet::from_iter((0..4).map(task)).join_all().await;
        endpoint.flush_all().await.unwrap();
        let (all, ranks, sum) = (&Group::ALL, Vec::from_iter(0..r.size), Reduction::Sum);
        endpoint.barrier(all).await.unwrap();
        assert_eq!(inbox.load::<usize>(0).unwrap(), 4 * count);

        let mut values = [[r.me + 1]; 4];
        endpoint.broadcast(all, 1, &mut values[0]).await.unwrap();
        endpoint.reduce(all, 0, &mut values[1], Reduction::Max).await.unwrap();
        endpoint.allreduce(all, &mut values[2], sum).await.unwrap();
        endpoint.scan(all, &mut values[3], sum).await.unwrap();
        let (reduced, up_to) = (if r.me == 0 { r.size } else { r.me + 1 }, |n| n * (n + 1) / 2);
        assert_eq!(values, [[2], [reduced], [up_to(r.size)], [up_to(r.me + 1)]]);
        assert_eq!(endpoint.allgather(all, &[r.me]).await.unwrap(), ranks);
        let gathered = endpoint.gather(all, 0, &[r.me]).await.unwrap();
        assert_eq!(gathered, if r.me == 0 { ranks } else { Vec::new() });
    });
}

fn a_task_awaits_block_collectives_updates_and_accumulates(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(8 + 4 * 5000), r.next);
    run(r, 0, async |r, endpoint| {
        for (turn, count) in [0, 3, 513, 4097].into_iter().enumerate() {
            for kind in KINDS {
                let call = Call::new(r, 0, kind, count, turn);
                check_waiting!(endpoint, &call, await);
            }
        }
        let (word, array, values) = (all[next].at(4), all[next].at(8), Vec::from_iter(0..5000u32));
        for old in [0.0, 1.5f32] {
            assert_eq!(endpoint.update(next, word, Update::Add(1.5)).await, Ok(old));
            endpoint.accumulate(next, &values, array, Reduction::Sum).await.unwrap();
        }
        let misaligned = endpoint.accumulate(next, &values, all[next].at(2), Reduction::Sum).await;
        assert_eq!(misaligned.unwrap_err().kind(), ErrorKind::InvalidArgument);
        endpoint.flush(next).await.unwrap();
        endpoint.barrier(&Group::ALL).await.unwrap();
        let wanted = [0, 3f32.to_bits()].into_iter().chain(values.iter().map(|value| 2 * value));
        assert_holds(&inbox, 0, bytemuck::cast_slice(&Vec::from_iter(wanted)));
    });
}

fn tasks_sleep_while_they_wait_for_events_and_room(r: &mut Rank) {
    let busy = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    run(r, 0, async |r, endpoint| {
        endpoint.barrier(&Group::ALL).await.unwrap();
        let (sender, next, data) = (endpoint.clone(), r.next, pattern(1, 2000));
        let sending = tokio::spawn(async move {
            for id in 0..100 {
                sender.send(next, &data, id).await.unwrap();
            }
        });
        // Nobody takes messages, so the sender waits for room, and this task for a local event.
        // On a slow target, the sends that do fit need more of the pause.
        let pause = Duration::from_millis(if r.count(1000) < 50 { 750 } else { 150 });
        let start = busy();
        assert!(timeout(pause, endpoint.next_event(Filter::LOCAL.peer(next))).await.is_err());
        assert!(busy() - start < pause / 5, "waiting took {:?} of CPU time", busy() - start);
        assert!(!sending.is_finished(), "there is no back-pressure");
        r.barrier();
        for wanted in 0..100 {
            let event = endpoint.next_event(Filter::REMOTE).await.unwrap();
            assert!(matches!(event, Event::Message { id, .. } if id == wanted), "{event:?}");
        }
        sending.await.unwrap();
    });
}

fn dropped_futures_lose_nothing(r: &mut Rank) {
    let ((inbox, all), next, count) = (r.expose(8 + 2 * LEN), r.next, r.count(100) as u64);
    inbox.write(8 + LEN, &pattern(r.me, LEN)).unwrap();
    r.barrier();
    run(r, 0, async |r, endpoint| {
        // This is the first contact, so these are still open when their futures go.
        let (mut data, mut landing) = (pattern(7, LEN), r.photon.buffer(vec![0u8; LEN]).unwrap());
        abandon(endpoint.put(next, &data, all[next].at(8))).await;
        abandon(endpoint.get(next, &mut landing, all[next].at(8 + LEN))).await;
        abandon(endpoint.get(next, &mut data, all[next].at(8 + LEN))).await;
        data.fill(0);
        abandon(endpoint.atomic(next, all[next].at(0), AtomicOp::Add(5))).await;
        abandon(endpoint.allreduce(&Group::ALL, &mut [1u8; 5000], Reduction::Sum)).await;
        endpoint.flush_all().await.unwrap();
        endpoint.barrier(&Group::ALL).await.unwrap();
        assert_eq!(inbox.load::<u64>(0).unwrap(), 5);
        assert_holds(&inbox, 8, &pattern(7, LEN));
        endpoint.post(|_| landing.as_slice().map(drop)).await.unwrap();
        assert_same(landing.as_slice().unwrap(), &pattern(next, LEN));
        assert_same(&data, &[0; LEN]);

        let region = r.region(8);
        let stale = r.photon.exchange(&region).unwrap()[next].at(0);
        drop(region);
        r.barrier();
        let error = match abandon(endpoint.get(next, &mut [0u64], stale)).await {
            Some(outcome) => outcome.unwrap_err(),
            None => endpoint.next_event(Filter::LOCAL).await.unwrap().into_result().unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::InvalidKey);

        let sender = endpoint.clone();
        let sending = tokio::spawn(async move {
            for id in 0..count {
                sender.send(next, &pattern(0, [8, 9000][id as usize % 2]), id).await.unwrap();
                tokio::task::yield_now().await;
            }
        });
        for wanted in 0..count {
            let event = loop {
                // This future may be woken for an event, and is dropped without another poll.
                let mut waiting = pin!(endpoint.next_event(Filter::REMOTE));
                match abandon(waiting.as_mut()).await {
                    Some(event) => break event.unwrap(),
                    None => tokio::task::yield_now().await,
                }
            };
            assert!(matches!(event, Event::Message { id, .. } if id == wanted), "{event:?}");
        }
        sending.await.unwrap();
        endpoint.barrier(&Group::ALL).await.unwrap();
        assert_eq!(endpoint.post(|endpoint| Ok(endpoint.outstanding(None))).await, Ok(0));
    });
}

fn a_task_revokes_a_group_and_shrinks_it(r: &mut Rank) {
    run(r, 0, async |r, endpoint| {
        if r.is_last() {
            endpoint.revoke(&Group::ALL).unwrap();
        }
        assert_eq!(endpoint.barrier(&Group::ALL).await.unwrap_err().kind(), ErrorKind::Revoked);
        abandon(endpoint.agree(&Group::ALL, 0)).await;
        assert_eq!(endpoint.agree(&Group::ALL, !(1 << r.me)).await.unwrap().value, !0 << r.size);
        let group = endpoint.shrink(&Group::ALL).await.unwrap();
        assert_eq!(endpoint.allgather(&group, &[r.me]).await, endpoint.members(&Group::ALL));
    });
}

fn posted_events_and_finalize_wake_a_task(r: &mut Rank) {
    run(r, 1, async |r, endpoint| {
        sending(endpoint, "hello").await.unwrap();
        assert!(matches!(endpoint.next_event(Filter::REMOTE).await, Ok(Event::Message { .. })));
        let (waiter, pause) = (endpoint.clone(), Duration::from_millis(5));
        let waiting = tokio::spawn(async move { waiter.next_event(Filter::LOCAL).await });
        sleep(pause).await;
        // A call that blocks must leave the task its wake-up.
        let blocking = endpoint.post(|endpoint| endpoint.wait_for(Filter::REMOTE.peer(0), pause));
        assert_eq!(blocking.await, Ok(None));
        endpoint.poster().post(3, [4; 4]).unwrap();
        assert!(matches!(waiting.await.unwrap(), Ok(Event::Posted { id: 3, .. })));

        let waiter = endpoint.clone();
        let waiting = tokio::spawn(async move { waiter.next_event(Filter::LOCAL).await });
        sleep(pause).await;
        r.photon.finalize().unwrap();
        assert_eq!(waiting.await.unwrap().unwrap_err().kind(), ErrorKind::Finalized);
    });
}
