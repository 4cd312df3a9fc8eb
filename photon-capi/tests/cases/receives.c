/* Tags, sends from registered memory, and posted receives. */
#include "cases.h"

static void expect_received(int peer, uint64_t value, uint64_t tag, uint64_t size, uint64_t receive)
{
    struct photon_event_t event = next_event(0, LEDGER, PHOTON_EVENT_KIND_RECEIVED);
    CHECK(event.peer == peer && event.id.u64 == value && event.size == size);
    CHECK(event.words[0] == tag && event.words[1] == receive && !event.data);
    OK(photon_release_event(&event));
}

static void expect_message(uint64_t value, uint64_t tag, uint64_t size, int seed)
{
    struct photon_event_t event = next_event(0, LEDGER, PHOTON_EVENT_KIND_MESSAGE);
    CHECK(event.peer == PREVIOUS && event.id.u64 == value && event.words[0] == tag);
    CHECK(event.size == size && is_filled(event.data, size, seed));
    OK(photon_release_event(&event));
}

void messages_land_in_the_receives_that_they_fit(void)
{
    enum { MOST = 300000 };
    static const uint64_t sizes[] = {0, 8, 4096, 20000, 100001, MOST}, tag = UINT64_MAX;
    static unsigned char plain[MOST + 1], wiped[MOST];
    for (int i = 0; i < 6; i++) {
        struct window w = open_window(2 * MOST + 1, i % 2);
        uint64_t size = sizes[i];
        memset(plain, 0, sizeof plain);
        OK(photon_receive_message(0, PREVIOUS, &tag, plain, size, 10));
        OK(photon_receive_message(0, PHOTON_ANY_SOURCE, NULL, w.bytes + MOST, MOST, 11));
        barrier();
        fill(w.bytes, size, SELF), fill(wiped, size, SELF + 1);
        OK(photon_send_from(0, NEXT, size, size ? &w.own : NULL, 1, 5, 20));
        OK(photon_send_tagged(0, NEXT, wiped, size, 2, tag));
        OK(photon_send_tagged(0, NEXT, wiped, size, 3, tag));
        memset(wiped, 0, size);
        expect_received(PREVIOUS, 1, 5, size, 11);
        CHECK(is_filled(w.bytes + MOST, size, PREVIOUS) && !w.bytes[MOST + size]);
        expect_received(PREVIOUS, 2, tag, size, 10);
        CHECK(is_filled(plain, size, PREVIOUS + 1) && !plain[size]);
        expect_message(3, tag, size, PREVIOUS + 1);
        expect_local(20);
        close_window(&w);
    }
}

void a_short_or_cancelled_receive_takes_nothing(void)
{
    unsigned char sent[9], landing[9] = {0};
    int cancelled;
    OK(photon_receive_message(0, PREVIOUS, NULL, landing, 9, 1));
    OK(photon_receive_message(0, PREVIOUS, NULL, landing, 8, 2));
    for (int wanted = 1; wanted >= 0; wanted--) {
        OK(photon_cancel_receive(0, 1, &cancelled));
        CHECK(cancelled == wanted);
    }
    barrier();
    fill(sent, 9, SELF);
    OK(photon_send_message(0, NEXT, sent, 9, 3));
    expect_message(3, 0, 9, PREVIOUS);
    struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_FAILED);
    CHECK(event.id.u64 == 2 && event.cause == PHOTON_CAUSE_OUT_OF_BOUNDS && !landing[0]);
    OK(photon_release_event(&event));

    buffer unregistered = {(uintptr_t)sent, 9, {0, 0}};
    REFUSED(photon_receive_message(0, NEXT, NULL, NULL, 8, 1), "data");
    REFUSED(photon_receive_message(0, NEXT, NULL, landing, UINT64_MAX, 1), "length");
    REFUSED(photon_receive_message(0, RANKS, NULL, landing, 8, 1), "no rank");
    REFUSED(photon_receive_message(2, NEXT, NULL, landing, 8, 1), "no endpoint 2");
    REFUSED(photon_cancel_receive(0, 1, NULL), "cancelled");
    REFUSED(photon_send_tagged(0, NEXT, NULL, 8, 1, 2), "data");
    REFUSED(photon_send_from(0, NEXT, 8, NULL, 1, 2, 3), "lbuf");
    REFUSED(photon_send_from(0, NEXT, 8, &unregistered, 1, 2, 3), "no registered region");
    OK(photon_cancel_receive(0, 1, &cancelled));
    CHECK(!cancelled);
}

void receives_match_in_any_order(void)
{
    enum { TAGS = 400, ANY_TAG = 2 * TAGS };
    static uint64_t landed[ANY_TAG + 1];
    int cancelled;
    /* Two for each tag, of which only one names the rank, and last one that takes anything. */
    for (uint64_t n = 0; n <= ANY_TAG; n++) {
        uint64_t tag = n % TAGS;
        int source = (n / TAGS + tag) % 2 ? PREVIOUS : PHOTON_ANY_SOURCE;
        OK(photon_receive_message(0, source, n < ANY_TAG ? &tag : NULL, &landed[n], 8, n));
    }
    for (uint64_t tag = 0; tag < TAGS; tag += 7) {
        OK(photon_cancel_receive(0, TAGS + tag, &cancelled));
        CHECK(cancelled);
    }
    barrier();
    for (uint64_t tag = TAGS; tag--;) {
        for (uint64_t n = tag; n < (tag % 7 == 0 && tag > 0 ? TAGS : 2 * TAGS); n += TAGS) {
            uint64_t taker = n == TAGS ? ANY_TAG : n;
            OK(photon_send_tagged(0, NEXT, &n, 8, 0, tag));
            struct photon_event_t event = next_event(0, LEDGER, PHOTON_EVENT_KIND_RECEIVED);
            CHECK(event.words[1] == taker && landed[taker] == n);
        }
    }
    OK(photon_cancel_receive(0, 0, &cancelled));
    CHECK(!cancelled);
}

/* The sender may write part of it from its own process, which valgrind does not see. */
void long_messages_fill_fresh_memory(void)
{
    enum { SIZE = 1 << 20 };
    struct window w = open_window(SIZE, 0);
    fill(w.bytes, SIZE, 1);
    for (int round = 0; round < 4; round++) {
        unsigned char *fresh = malloc(SIZE);
        if (SELF == RANKS - 1)
            OK(photon_receive_message(0, 0, NULL, fresh, SIZE, 1));
        barrier();
        if (SELF == 0)
            OK(photon_send_from(0, RANKS - 1, SIZE, &w.own, 2, 0, 3));
        if (SELF == RANKS - 1) {
            next_event(0, LEDGER, PHOTON_EVENT_KIND_RECEIVED);
            CHECK(!memcmp(fresh, w.bytes, SIZE));
        }
        if (SELF == 0)
            expect_local(3);
        free(fresh);
    }
    close_window(&w);
}
