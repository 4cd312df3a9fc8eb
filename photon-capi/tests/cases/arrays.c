/* Strides in several dimensions, typed atomics, accumulates and direct pointers. */
#include "cases.h"

enum { QUIET = NO_LCE | NO_RCE };

void a_block_of_a_grid_goes_there_and_back(void)
{
    enum { BLOCK = 3 * 4 * 5 * 6, GRID = 1000, BACK = 4000 };
    struct window w = open_window(BACK + BLOCK, 0);
    struct photon_dimension_t steps[17] = {{4, 3, 5}, {5, 12, 30}, {6, 60, 200}};
    struct photon_stride_nd_t block = {3, 3, steps};
    buffer grid = at(w.next, GRID), back = at(w.own, BACK);
    unsigned char wanted[BACK - GRID] = {0};
    fill(w.bytes, BLOCK, SELF);
    for (int i = 0; i < BLOCK; i++)
        wanted[i % 3 + i / 3 % 4 * 5 + i / 12 % 5 * 30 + i / 60 * 200] = pattern(PREVIOUS, i);
    OK(photon_put_strided_nd(0, NEXT, &block, &w.own, &grid, id(1), id(2), 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    barrier();
    OK(photon_get_strided_nd(0, NEXT, &block, &back, &grid, id(3), id(0), NO_RCE));
    expect_local(3);

    REFUSED(photon_put_strided_nd(0, NEXT, NULL, &w.own, &grid, id(1), id(2), 0), "stride");
    REFUSED(photon_put_strided_nd(0, NEXT, &block, NULL, &grid, id(1), id(2), 0), "lbuf");
    REFUSED(photon_get_strided_nd(0, NEXT, &block, &back, NULL, id(1), id(2), 0), "rbuf");
    steps[1].local = steps[1].remote = 4;
    REFUSED(photon_put_strided_nd(0, NEXT, &block, &w.own, &grid, id(1), id(2), 0), "overlap");
    REFUSED(photon_get_strided_nd(0, NEXT, &block, &back, &grid, id(1), id(2), 0), "overlap");
    steps[1].count = UINT64_MAX;
    REFUSED(photon_put_strided_nd(0, NEXT, &block, &w.own, &grid, id(1), id(2), 0), "overflow");
    block.count = 17;
    REFUSED(photon_put_strided_nd(0, NEXT, &block, &w.own, &grid, id(1), id(2), 0), "at most 16");
    block.count = 1, block.dimensions = NULL;
    REFUSED(photon_put_strided_nd(0, NEXT, &block, &w.own, &grid, id(1), id(2), 0), "dimensions");
    buffer here[] = {w.own, w.own}, there[] = {grid, at(grid, 7)};
    here[0].size = here[1].size = 8;
    REFUSED(photon_put_vectored(0, NEXT, 2, here, there, id(1), id(2), 0), "overlap");
    OK(photon_flush(0, NEXT));
    barrier();
    CHECK(!memcmp(w.bytes + GRID, wanted, sizeof wanted) && is_filled(w.bytes + BACK, BLOCK, SELF));
    close_window(&w);
}

void a_long_list_of_parts_moves(void)
{
    enum { COUNT = 70000 };
    struct window w = open_window(3 * COUNT, 1);
    buffer *here = calloc(2 * COUNT, sizeof *here), *there = here + COUNT;
    fill(w.bytes, COUNT, SELF);
    for (int i = 0; i < COUNT; i++) {
        here[i] = at(w.own, i), here[i].size = 1;
        there[i] = at(w.next, 3 * COUNT - 1 - 2 * i);
    }
    OK(photon_put_vectored(0, NEXT, COUNT, here, there, id(1), id(2), 0));
    free(here);
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    for (int i = 0; i < COUNT; i++) {
        unsigned char *part = w.bytes + 3 * COUNT - 1 - 2 * i;
        CHECK(part[0] == pattern(PREVIOUS, i) && !part[-1]);
    }
    close_window(&w);
}

/* Updates the number at byte 8 of the next rank, and fetches the old one to byte 0. */
static int update(struct window *w, photon_datatype type, int op, const void *operand,
                  const void *expected)
{
    buffer word = at(w->next, 8);
    int status =
        photon_update(0, NEXT, &w->own, &word, type, op, operand, expected, id(1), id(0), NO_RCE);
    if (status == PHOTON_OK)
        expect_local(1);
    return status;
}

#define STEP(T, type, op, operand, expected, old)                                  \
    do {                                                                           \
        T numbers[] = {operand, expected, old};                                    \
        OK(update(&w, type, PHOTON_UPDATE_##op, numbers, numbers + 1));            \
        CHECK(!memcmp(w.bytes, numbers + 2, sizeof(T)));                           \
        CHECK(sizeof(T) == 8 || (w.bytes[4] == 0xee && w.bytes[12] == 0xee));      \
    } while (0)

/* Each starts and ends with a number that is 0. */
#define ARITHMETIC(T, type)                           \
    do {                                              \
        STEP(T, type, ADD, 5, 0, 0);                  \
        STEP(T, type, MIN, -2, 0, 5);                 \
        STEP(T, type, MAX, 3, 0, (T)-2 < 5 ? -2 : 5); \
        STEP(T, type, SWAP, 7, 0, (T)-2 < 5 ? 3 : 5); \
        STEP(T, type, COMPARE_SWAP, 1, 6, 7);         \
        STEP(T, type, COMPARE_SWAP, 0, 7, 7);         \
    } while (0)

void updates_work_on_every_type(void)
{
    struct window w = open_window(16, 0);
    ARITHMETIC(int64_t, PHOTON_INT64);
    ARITHMETIC(uint64_t, PHOTON_UINT64);
    ARITHMETIC(double, PHOTON_DOUBLE);
    barrier();
    w.bytes[4] = w.bytes[12] = 0xee;
    barrier();
    ARITHMETIC(int32_t, PHOTON_INT32);
    ARITHMETIC(uint32_t, PHOTON_UINT32);
    ARITHMETIC(float, PHOTON_FLOAT);
    STEP(uint32_t, PHOTON_UINT32, OR, 12, 0, 0);
    STEP(uint32_t, PHOTON_UINT32, AND, 6, 0, 12);
    STEP(uint32_t, PHOTON_UINT32, XOR, 5, 0, 4);

    uint32_t one[2] = {1, 1}, *halves = (uint32_t *)w.bytes;
    buffer word = at(w.next, 8), odd = at(w.next, 10);
    REFUSED(update(&w, PHOTON_INT16, PHOTON_UPDATE_ADD, one, NULL), "32 or 64");
    REFUSED(update(&w, PHOTON_FLOAT, PHOTON_UPDATE_OR, one, NULL), "integers");
    REFUSED(update(&w, PHOTON_INT32, 0, one, NULL), "PHOTON_UPDATE_");
    REFUSED(update(&w, PHOTON_INT32, PHOTON_UPDATE_ADD, NULL, NULL), "operand");
    REFUSED(update(&w, PHOTON_INT32, PHOTON_UPDATE_COMPARE_SWAP, one, NULL), "expected");
    buffer *places[] = {NULL, &odd, &word};
    const char *errors[] = {"rbuf", "align", NULL};
    for (int i = 0; i < 3; i++) {
        int status = photon_update(0, NEXT, NULL, places[i], PHOTON_UINT32, PHOTON_UPDATE_ADD, one,
                                   NULL, id(0), id(0), QUIET);
        if (errors[i])
            REFUSED(status, errors[i]);
        else
            OK(status);
    }
    OK(photon_flush(0, NEXT));
    OK(update(&w, PHOTON_UINT32, PHOTON_UPDATE_READ, NULL, NULL));
    CHECK(halves[0] == 2);
    close_window(&w);
}

static int accumulate(uint64_t count, photon_datatype type, int op, buffer *from, buffer *to)
{
    return photon_accumulate(0, 0, count, type, op, from, to, id(0), id(0), QUIET);
}

void accumulates_reduce_into_the_target(void)
{
    enum { COUNT = 3000, THERE = 8 * COUNT };
    static const int16_t results[] = {2, -10, 12, -120, 4, -2, -6};
    struct window w = open_window(2 * THERE, 0);
    int16_t *shorts = (int16_t *)w.bytes;
    buffer to = at(w.next, THERE);
    for (int op = PHOTON_COLL_OP_SUM; op <= PHOTON_COLL_OP_XOR; op++) {
        for (int i = 0; i < 6; i++)
            shorts[i] = -10, shorts[THERE / 2 + i] = 12;
        barrier();
        OK(photon_accumulate(0, NEXT, 5, PHOTON_INT16, op, &w.own, &to, id(1), id(2), 0));
        expect_local(1);
        expect(LEDGER, 2, PREVIOUS);
        for (int i = 0; i < 6; i++)
            CHECK(shorts[THERE / 2 + i] == (i < 5 ? results[op - PHOTON_COLL_OP_SUM] : 12));
    }

    double *doubles = (double *)w.bytes;
    for (int i = 0; i < COUNT; i++)
        doubles[i] = i * 0.5, doubles[COUNT + i] = 1;
    barrier();
    buffer first = at(w.all[0], THERE), odd = at(first, 4), *own = &w.own;
    int sum = PHOTON_COLL_OP_SUM;
    REFUSED(accumulate(1, PHOTON_DOUBLE, sum, own, &odd), "aligned");
    REFUSED(accumulate(1, PHOTON_DOUBLE, PHOTON_COLL_OP_XOR, own, &first), "integers");
    REFUSED(accumulate(1, PHOTON_DOUBLE, PHOTON_COLL_OP_MINLOC, own, &first), "op");
    REFUSED(accumulate(1, PHOTON_FLOAT_COMPLEX, sum, own, &first), "type");
    REFUSED(accumulate(UINT64_MAX / 8 + 2, PHOTON_DOUBLE, sum, own, &first), "no memory");
    REFUSED(accumulate(1, PHOTON_DOUBLE, sum, NULL, &first), "lbuf");
    REFUSED(accumulate(1, PHOTON_DOUBLE, sum, own, NULL), "rbuf");
    OK(accumulate(0, PHOTON_DOUBLE, sum, NULL, NULL));
    for (int round = 0; round < 4; round++)
        OK(accumulate(COUNT, PHOTON_DOUBLE, sum, own, &first));
    OK(photon_flush(0, 0));
    barrier();
    for (int i = 0; i < COUNT; i++)
        CHECK(doubles[COUNT + i] == (SELF ? 1 : 1 + 2 * i * RANKS));
    close_window(&w);
}

void a_direct_pointer_leads_into_allocated_memory(void)
{
    int is_shared = !getenv("PHOTON_BACKEND") || !strcmp(getenv("PHOTON_BACKEND"), "shm");
    for (int allocated = 0; allocated < 2; allocated++) {
        struct window w = open_window(9000, allocated);
        buffer part = at(w.next, 5000);
        void *start = &w, *inside = &w;
        OK(photon_direct_pointer(NEXT, &part, &inside));
        OK(photon_direct_pointer(NEXT, &w.next, &start));
        REFUSED(photon_direct_pointer(NEXT, &part, NULL), "ptr");
        if (!allocated || !is_shared) {
            CHECK(!start && !inside);
            close_window(&w);
            continue;
        }
        CHECK(start && inside == (char *)start + 5000);
        fill(start, 9000, SELF);
        OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(0), id(1), NO_LCE));
        expect(LEDGER, 1, PREVIOUS);
        CHECK(is_filled(w.bytes, 9000, PREVIOUS));
        REFUSED(photon_direct_pointer(NEXT, NULL, &inside), "rbuf");
        REFUSED(photon_direct_pointer(RANKS, &part, &inside), "no rank");
        close_window(&w);
        barrier();
        CHECK(photon_direct_pointer(NEXT, &part, &start) == PHOTON_ERROR && !start);
        CHECK(photon_last_failure(NULL, NULL, NULL) == PHOTON_CAUSE_INVALID_KEY);
    }
}
