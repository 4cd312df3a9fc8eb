/* Memory that may not be written, and transfers that write what they read. */
#include "cases.h"

void read_only_memory_is_only_a_source(void)
{
    static const _Alignas(8) unsigned char table[9000] = {1, 2, 3, [8999] = 4};
    struct window w = open_window(sizeof table, 1);
    buffer tables[MOST_RANKS];
    OK(photon_register_buffer((void *)table, sizeof table));
    buffer own = describe((void *)table, sizeof table), keyless = {own.addr, own.size, {0, 0}};
    OK(photon_exchange(&own, tables, sizeof own));

    OK(photon_put_with_completion(NEXT, sizeof table, &own, &w.next, id(1), id(2), NO_LCE));
    expect(LEDGER, 2, PREVIOUS);
    CHECK(!memcmp(w.bytes, table, sizeof table));
    memset(w.bytes, 0, sizeof table);
    OK(photon_get_with_completion(NEXT, sizeof table, &w.own, &tables[NEXT], id(3), id(0), NO_RCE));
    expect_local(3);
    CHECK(!memcmp(w.bytes, table, sizeof table));

    struct photon_stride_t stride = {2, 8, 16, 16};
    buffer *theirs = &tables[NEXT], *locals[] = {&own, &keyless};
    REFUSED(photon_put_with_completion(NEXT, 8, &w.own, theirs, id(1), id(2), 0), "read-only");
    REFUSED(photon_put_vectored(0, NEXT, 1, &w.own, theirs, id(1), id(2), 0), "read-only");
    REFUSED(photon_fetch_op(0, NEXT, NULL, theirs, PHOTON_WORD_ADD, 1, id(1), id(2), 0), "read-only");
    for (int i = 0; i < 2; i++) {
        buffer *to = locals[i], *from = &w.next;
        REFUSED(photon_get_with_completion(NEXT, 8, to, from, id(1), id(2), NO_RCE), "read-only");
        REFUSED(photon_get_with_completion(NEXT, 5000, to, from, id(1), id(2), 0), "read-only");
        REFUSED(photon_get_strided(0, NEXT, &stride, to, from, id(1), id(2), 0), "read-only");
        REFUSED(photon_get_vectored(0, NEXT, 1, to, from, id(1), id(2), 0), "read-only");
        REFUSED(photon_atomic(NEXT, to, from, PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, NO_RCE), "read-only");
    }
    REFUSED(photon_receive_message(0, PHOTON_ANY_SOURCE, NULL, (void *)table, 8, 1), "read-only");
    close_window(&w);
    OK(photon_unregister_buffer((void *)table, sizeof table));
}

void overlapping_transfers_read_before_they_write(void)
{
    enum { HALF = 100000 };
    for (int allocated = 0; allocated < 2; allocated++) {
        struct window w = open_window(2 * HALF, allocated);
        buffer later = at(w.own, 1);
        fill(w.bytes, HALF, 1);
        OK(photon_put_with_completion(SELF, HALF, &w.own, &later, id(1), id(2), NO_LCE));
        expect(LEDGER, 2, SELF);
        CHECK(is_filled(w.bytes + 1, HALF, 1));

        /* The halves change places. */
        buffer first = {w.own.addr, HALF, w.own.priv}, second = at(w.own, HALF);
        buffer to[] = {first, second}, from[] = {second, first};
        fill(w.bytes, HALF, 2), fill(w.bytes + HALF, HALF, 3);
        OK(photon_get_vectored(0, SELF, 2, to, from, id(3), id(0), NO_RCE));
        expect_local(3);
        CHECK(is_filled(w.bytes, HALF, 3) && is_filled(w.bytes + HALF, HALF, 2));
        close_window(&w);
    }
}
