/* Registration, put and get with completion, and atomics. */
#include "cases.h"

void a_range_inside_a_region_shares_its_key(void)
{
    static char bytes[300];
    const struct photon_buffer_priv_t *whole, *inner;
    OK(photon_register_buffer(bytes + 1, 100));
    OK(photon_register_buffer(bytes + 101, 100));
    OK(photon_register_buffer(bytes + 10, 20));
    OK(photon_get_buffer_private(bytes + 1, 100, &whole));
    OK(photon_get_buffer_private(bytes + 10, 20, &inner));
    CHECK(whole == inner && (whole->key0 || whole->key1));
    CHECK(photon_get_buffer_private(bytes + 90, 20, &inner) == PHOTON_ERROR && !inner);

    OK(photon_unregister_buffer(bytes + 1, 100));
    OK(photon_get_buffer_private(bytes + 1, 100, &inner));
    OK(photon_unregister_buffer(bytes + 10, 20));
    CHECK(photon_get_buffer_private(bytes + 10, 20, &inner) == PHOTON_ERROR);
    REFUSED(photon_unregister_buffer(bytes + 10, 20), "not registered");

    OK(photon_register_buffer(bytes, 300));
    OK(photon_unregister_buffer(bytes + 101, 100));
    OK(photon_get_buffer_private(bytes + 101, 100, &inner));
    OK(photon_unregister_buffer(bytes, 300));
    CHECK(photon_get_buffer_private(bytes + 101, 100, &inner) == PHOTON_ERROR);
}

void each_of_ten_thousand_regions_is_found(void)
{
    enum { COUNT = 10000, PITCH = 128 };
    static char bytes[COUNT][PITCH];
    const struct photon_buffer_priv_t *key, *last = NULL;
    if (SELF != 0)
        return;
    for (int i = 0; i < COUNT; i++)
        OK(photon_register_buffer(bytes[i], 1 + i % 100));
    for (int i = 0; i < COUNT; i++) {
        OK(photon_get_buffer_private(bytes[i] + i % 100, 1, &key));
        CHECK(key != last);
        last = key;
        CHECK(photon_get_buffer_private(bytes[i], 2 + i % 100, &key) == PHOTON_ERROR);
    }
    for (int i = 0; i < COUNT; i++)
        OK(photon_unregister_buffer(bytes[i], 1 + i % 100));
}

void puts_and_gets_move_every_size(void)
{
    static const uint64_t sizes[] = {1, 8, 9, 300, 2048, 2049, 70001, 600000};
    enum { OUT = 3, IN = 1 << 20, BACK = 2 << 20 };
    for (int allocated = 0; allocated < 2; allocated++) {
        struct window w = open_window(3 << 20, allocated);
        for (int i = 0; i < 8; i++) {
            buffer from = at(w.own, OUT), to = at(w.next, IN + 1), back = at(w.own, BACK);
            if (i % 2)
                from.priv.key0 = from.priv.key1 = back.priv.key0 = back.priv.key1 = 0;
            from.size = to.size = 0;
            fill(w.bytes + OUT, sizes[i], SELF + i);
            OK(photon_put_with_completion(NEXT, sizes[i], &from, &to, id(0), id(UINT64_MAX), 0));
            expect_local(0);
            memset(w.bytes + OUT, 0, sizes[i]);
            expect(LEDGER, UINT64_MAX, PREVIOUS);
            CHECK(is_filled(w.bytes + IN + 1, sizes[i], PREVIOUS + i));
            CHECK(!w.bytes[IN] && !w.bytes[IN + 1 + sizes[i]]);
            barrier();

            OK(photon_get_with_completion(NEXT, sizes[i], &back, &to, id(UINT64_MAX), id(0), 0));
            expect_local(UINT64_MAX);
            CHECK(is_filled(w.bytes + BACK, sizes[i], SELF + i) && !w.bytes[BACK + sizes[i]]);
            expect(LEDGER, 0, PREVIOUS);
            barrier();
        }
        close_window(&w);
    }
}

void either_id_can_be_left_out(void)
{
    OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(1), id(2), NO_LCE | NO_RCE));
    OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(3), id(4), NO_RCE));
    expect_local(3);
    OK(photon_get_with_completion(NEXT, 0, NULL, NULL, id(5), id(6), NO_LCE));
    expect(LEDGER, 6, PREVIOUS);
    barrier();

    OK(photon_put_with_completion(SELF, 0, NULL, NULL, id(7), id(8), NO_LCE));
    int found = 0, source;
    photon_cid cid;
    while (!found)
        OK(photon_probe_completion(SELF, &found, NULL, &cid, &source, NULL, LEDGER));
    CHECK(cid.u64 == 8 && source == SELF);
}

static unsigned char called_with[LONGEST_ID];
static photon_cid called;

static void remember(photon_cid cid)
{
    called = cid;
    if (cid.size)
        memcpy(called_with, cid.data, cid.size);
    /* A callback may call the library. */
    OK(photon_put_with_completion(SELF, 0, NULL, NULL, id(0), id(0), NO_LCE | NO_RCE));
}

static photon_cid probe_with_callback(int kind)
{
    int found = 0, source;
    photon_cid cid;
    while (!found)
        OK(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &cid, &source, remember, kind));
    return cid;
}

void byte_ids_reach_callbacks(void)
{
    unsigned char bytes[LONGEST_ID + 1];
    photon_cid cid = {.data = bytes}, got;
    for (cid.size = 1; cid.size <= LONGEST_ID; cid.size++) {
        fill(bytes, cid.size, cid.size);
        OK(photon_put_with_completion(NEXT, 0, NULL, NULL, cid, cid, 0));
        memset(bytes, 0, sizeof bytes);
        got = probe_with_callback(EVQ);
        CHECK(called.size == cid.size && is_filled(called_with, cid.size, cid.size));
        CHECK(got.size == cid.size && is_filled(got.data, cid.size, cid.size));
        got = probe_with_callback(LEDGER);
        CHECK(called.size == cid.size && is_filled(called_with, cid.size, cid.size));
        CHECK(got.size == (cid.size == 8 ? 0 : cid.size));
        CHECK(is_filled(got.size ? got.data : (void *)&got.u64, cid.size, cid.size));
    }
    REFUSED(photon_put_with_completion(NEXT, 0, NULL, NULL, id(1), cid, 0), "max_cid_size");

    uint64_t value = 0x1122334455667788;
    OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(5), id(value), 0));
    CHECK(probe_with_callback(EVQ).u64 == 5 && called.size == 0 && called.u64 == 5);
    CHECK(probe_with_callback(LEDGER).u64 == value);
    CHECK(called.size == 8 && !memcmp(called_with, &value, 8));
}

void posts_queue_and_keep_their_order(void)
{
    enum { COUNT = 20000 };
    struct window w = open_window(COUNT * 8, 0);
    for (uint64_t i = 0; i < COUNT; i++) {
        buffer from = {.addr = (uintptr_t)&i}, to = at(w.next, i * 8);
        OK(photon_put_with_completion(NEXT, 8, &from, &to, id(i), id(i), NO_LCE));
    }
    int found, source, remaining;
    photon_cid cid;
    OK(photon_probe_completion(NEXT, &found, &remaining, &cid, &source, NULL, EVQ));
    CHECK(!found && source == NEXT && remaining > 0 && remaining < COUNT + 1);
    barrier();
    for (uint64_t i = 0; i < COUNT; i++) {
        expect(LEDGER, i, PREVIOUS);
        CHECK(w.words[i] == i);
    }
    retire();
    close_window(&w);
}

static void expect_failure(uint64_t value, photon_cause cause)
{
    int result, found, source, remaining, peer, has_id;
    photon_cid cid;
    do {
        remaining = -1;
        result = photon_probe_completion(-1, &found, &remaining, &cid, &source, NULL, EVQ);
        CHECK(!found);
    } while (result == PHOTON_OK);
    CHECK(result == PHOTON_ERROR && remaining == 0);
    CHECK(photon_last_failure(&peer, &has_id, &cid) == cause);
    CHECK(peer == NEXT && has_id && cid.u64 == value);
    retire();
}

void a_failure_spoils_one_probe(void)
{
    struct window w = open_window(4096, 0);
    buffer edge = at(w.next, 4090), keyless = {.addr = w.next.addr};
    OK(photon_put_with_completion(NEXT, 8, &w.own, &edge, id(1), id(2), 0));
    expect_failure(1, PHOTON_CAUSE_OUT_OF_BOUNDS);
    OK(photon_put_with_completion(NEXT, 8, &w.own, &keyless, id(3), id(4), NO_LCE));
    expect_failure(4, PHOTON_CAUSE_INVALID_KEY);
    OK(photon_get_with_completion(NEXT, 8, &w.own, &edge, id(5), id(6), 0));
    struct photon_event_t event = next_event(0, EVQ, PHOTON_EVENT_KIND_FAILED);
    CHECK(event.peer == NEXT && event.id.u64 == 5 && strstr(event.text, "4096"));
    OK(photon_release_event(&event));

    OK(photon_put_with_completion(NEXT, 8, &w.own, &w.next, id(7), id(8), 0));
    expect_local(7);
    expect(LEDGER, 8, PREVIOUS);
    close_window(&w);
}

/* Runs an atomic on the next rank's first word, and returns the old value. */
static int64_t apply(struct window *w, photon_datatype type, photon_atomic_op op, int64_t operand)
{
    buffer result = at(w->own, 64);
    w->words[8] = operand;
    OK(photon_atomic(NEXT, &result, &w->next, type, op, 1, 2, 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    return w->words[8];
}

void atomics_return_the_old_value(void)
{
    for (int allocated = 0; allocated < 2; allocated++) {
        struct window w = open_window(4096, allocated);
        CHECK(apply(&w, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 5) == 0);
        CHECK(apply(&w, PHOTON_UINT64, PHOTON_ATOMIC_MIN, -3) == 5);
        CHECK(apply(&w, PHOTON_INT64, PHOTON_ATOMIC_MIN, -3) == 5);
        CHECK(apply(&w, PHOTON_UINT64, PHOTON_ATOMIC_MAX, 9) == -3);
        CHECK(apply(&w, PHOTON_INT64, PHOTON_ATOMIC_MAX, 9) == -3);

        buffer result = at(w.own, 64), odd = at(w.next, 4);
        for (int i = 0; i < 2; i++) {
            OK(photon_compare_swap(0, NEXT, &result, &w.next, 9, 12 + i, id(3), id(0), NO_RCE));
            expect_local(3);
            CHECK(w.words[8] == (i ? 12u : 9u));
        }
        OK(photon_fetch_op(0, NEXT, NULL, &w.next, PHOTON_WORD_XOR, 6, id(4), id(0), NO_RCE));
        CHECK(next_event(0, EVQ, PHOTON_EVENT_KIND_LOCAL).words[0] == 12);
        barrier();
        CHECK(w.words[0] == 10);
        REFUSED(photon_atomic(NEXT, &result, &odd, PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, 0), "align");
        REFUSED(photon_atomic(NEXT, &result, &w.next, PHOTON_FLOAT, PHOTON_ATOMIC_SUM, 1, 2, 0), "INT64");
        close_window(&w);
    }
}
