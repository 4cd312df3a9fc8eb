/* Handles and keys that have been given back. jobs.c has those that outlive their job. */
#include "cases.h"

void a_freed_group_is_refused(void)
{
    int self = SELF;
    photon_coll_comm first, second;
    OK(photon_collective_comm_create(&self, 1, RANKS, &first));
    OK(photon_collective_comm_free(first));
    OK(photon_collective_comm_create(&self, 1, RANKS, &second));
    REFUSED(photon_collective_comm_free(first), "no group");
    REFUSED(photon_collective_comm_free(&self), "no group");

    struct photon_collective_t call = {.kind = PHOTON_COLLECTIVE_BARRIER, .group = first};
    REFUSED(photon_collective_run(0, &call), "no group");
    REFUSED(photon_collective_post(0, &call, 1), "no group");
    call.group = second;
    OK(photon_collective_run(0, &call));
    OK(photon_collective_comm_free(second));
    OK(photon_collective_comm_free(NULL));
}

void an_event_is_released_once(void)
{
    enum { EVENTS = 200 };
    static unsigned char bytes[EVENTS];
    static struct photon_event_t events[EVENTS];
    fill(bytes, EVENTS, 1);
    photon_cid long_id = {.data = bytes, .size = 20};
    OK(photon_put_with_completion(SELF, 0, NULL, NULL, long_id, id(0), NO_RCE));
    struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_LOCAL), copy = event;
    OK(photon_release_event(&event));
    OK(photon_release_event(&event));

    for (int round = 0; round < 2; round++) {
        for (int size = 0; size < EVENTS; size++) {
            OK(photon_send_message(0, SELF, bytes, size, 1));
            events[size] = next_event(0, LEDGER, PHOTON_EVENT_KIND_MESSAGE);
        }
        for (int size = 0; size < EVENTS; size++) {
            REFUSED(photon_release_event(&copy), "released already");
            CHECK((uintptr_t)events[size].data % 16 == 0 && is_filled(events[size].data, size, 1));
            copy = events[size];
            OK(photon_release_event(&events[size]));
        }
    }
}

void registered_memory_is_not_freed(void)
{
    struct window w = open_window(8192, 1), gone = open_window(8192, 1);
    OK(photon_register_buffer(gone.bytes + 100, 50));
    REFUSED(photon_free(gone.bytes), "still registered");
    OK(photon_put_with_completion(NEXT, 8192, &gone.own, &w.next, id(1), id(0), NO_RCE));
    expect_local(1);
    OK(photon_unregister_buffer(gone.bytes + 100, 50));
    close_window(&gone);

    photon_cid long_id = {.data = w.bytes, .size = 20};
    for (uint64_t size = 8; size <= 8192; size *= 32) {
        REFUSED(photon_put_with_completion(NEXT, size, &gone.own, &w.next, id(1), id(2), 0), "regist");
        REFUSED(photon_put_with_completion(NEXT, size, &gone.own, &w.next, long_id, id(2), 0), "regist");
        REFUSED(photon_get_with_completion(NEXT, size, &gone.own, &w.next, id(1), id(2), 0), "regist");
        REFUSED(photon_send_from(0, NEXT, size, &gone.own, 1, 0, 2), "regist");
    }
    REFUSED(photon_free(gone.bytes), "freed already");

    /* A short source that is still there may have any key. */
    uint64_t value = 5;
    buffer plain = {(uintptr_t)&value, 8, gone.own.priv};
    barrier();
    OK(photon_put_with_completion(NEXT, 8, &plain, &w.next, id(0), id(2), NO_LCE));
    expect(LEDGER, 2, PREVIOUS);
    CHECK(w.words[0] == 5);
    close_window(&w);
}
